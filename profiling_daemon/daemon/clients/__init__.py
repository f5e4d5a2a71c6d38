"""The daemon as a target: its side of each client's connection."""
