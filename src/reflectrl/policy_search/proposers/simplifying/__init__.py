"""Shorter versions of a program. They keep its comments and layout, and episodes decide whether they will do."""
