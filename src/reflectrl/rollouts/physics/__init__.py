"""Gymnasium's MuJoCo tasks, many episodes at a time."""
