"""Text from a model: sampling, batching and printing."""
