"""Runs a compiled program: its memory, its streams and its profile."""
