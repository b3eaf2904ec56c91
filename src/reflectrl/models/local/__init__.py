"""The embedded model: transformers for the weights, llguidance for the form of replies. Needs the `local` extra."""
