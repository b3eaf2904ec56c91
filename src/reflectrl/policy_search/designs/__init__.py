"""The search for programs without a language model: probe the plant, build controllers from blocks, tune, simplify."""
