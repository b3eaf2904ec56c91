"""Proposers that search numbers: optimisers, planners, and the tuner of a program's constants."""
