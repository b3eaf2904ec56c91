"""A policy as a file for somewhere else: Python, C or an FMU."""
