"""PROF, which writes reward code for logs that have no rewards, with its baselines and offline learners."""
