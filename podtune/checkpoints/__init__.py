"""Checkpoints: their format, their folder, and their way into and out of a program."""
