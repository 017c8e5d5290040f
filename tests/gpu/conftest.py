# These need Triton, so only `make test-triton` and `make test-gpu`, which name them, run them.
collect_ignore = ["kernels"]
