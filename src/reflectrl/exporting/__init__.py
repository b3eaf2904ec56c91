"""Exporting a policy as a Python file, as C, or as an FMU."""
