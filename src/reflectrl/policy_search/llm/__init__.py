"""Proposers that ask a language model, and what they tell it."""
