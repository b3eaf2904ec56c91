"""Compiling controllers and reward code to machine code or C, through one typed intermediate representation (IR)."""
