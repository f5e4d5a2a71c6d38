"""The daemon as a host: its side of each runtime's connection."""
