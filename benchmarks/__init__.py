"""podtune beside Transformers, on the same work, in one run. Start with `make bench`."""
