"""Reads PIPE timelines into the model."""
