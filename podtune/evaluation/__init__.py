"""Measuring a model on data: for `podtune evaluate`, and for validation during a run."""
