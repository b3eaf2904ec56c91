"""Proposers of programs that need no model: blocks, lineages and the simplifier."""
