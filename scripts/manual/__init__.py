"""Generates the API reference, and holds the other docs against the source."""
