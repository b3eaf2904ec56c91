"""Logged transitions: reading them from every format, and checking them."""
