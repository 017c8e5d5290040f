"""Checks that refuse, or warn of, what the SDK would not run as written."""
