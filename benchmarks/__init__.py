"""podtune beside its peers, on the same work, in one run. Start with `make bench`."""
