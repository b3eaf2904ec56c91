"""Grids of runs, their statistics, and the HTML report."""
