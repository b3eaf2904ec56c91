"""Prompt-driven exploration (PDE) for language-conditioned policies."""
