"""The code that runs a program. It also runs beside a simulator, so it needs only Python 3.8 and NumPy 1."""
