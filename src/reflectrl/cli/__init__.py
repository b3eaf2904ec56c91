"""The `reflectrl` command, which parses flags, calls the library and prints."""
