"""Timelines to spans, spans to statistics, and both to other formats."""
