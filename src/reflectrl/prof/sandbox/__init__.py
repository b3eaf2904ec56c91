"""Running untrusted reward code in a child process with limits."""
