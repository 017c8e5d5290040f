"""Tuned PyTorch code. A private PyTorch op is probed once, and has a public fallback."""
