"""The subset of Python that controllers and rewards are written in: its check, its constants and how it runs."""
