"""Stable-Baselines3's learners on a search's budget of episodes."""
