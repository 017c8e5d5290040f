"""The ops, by family. Each is one record: a PyTorch function, its result types and gradient."""
