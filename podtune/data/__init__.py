"""From a file of records to the batch of each step."""
