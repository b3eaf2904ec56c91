"""The code that runs in the process of the user's environment, perhaps under another interpreter.

This package and what it imports need only Python 3.8 and NumPy.
"""
