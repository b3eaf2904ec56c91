"""Blocks as one HTML page that needs no script and no network."""
