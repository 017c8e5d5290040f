"""Generate text: requests, the engine that batches them, sampling and beam search."""
