"""Planning on counted transitions, for tables."""
