"""Reads what the daemon sends, live or from a file."""
