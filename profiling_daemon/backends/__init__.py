"""The daemon's built-in backend contexts."""
