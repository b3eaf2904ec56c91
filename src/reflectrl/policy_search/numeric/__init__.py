"""The proposers that need no language model: evolution strategies, planners and the tuner of constants."""
