"""What runs a program. These files also run beside a simulator, so they need only Python 3.8 and NumPy 1."""
