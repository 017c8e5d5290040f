"""Training data: files become records, records become examples, and examples become batches."""
