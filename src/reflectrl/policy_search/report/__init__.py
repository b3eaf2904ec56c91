"""The report of a search, of a controller file and of a comparison."""
