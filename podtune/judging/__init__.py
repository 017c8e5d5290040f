"""Generate answers to the prompts of a data set, score them, and write them out."""
