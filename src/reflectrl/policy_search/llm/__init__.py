"""The proposers that ask a language model, and the text that they show it."""
