"""Modules that update weights in place."""
