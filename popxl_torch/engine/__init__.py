"""Graphs, gradients, checks and their execution on PyTorch. Private: use `popxl`."""
