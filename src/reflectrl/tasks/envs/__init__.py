"""Importing this module registers our environments with Gymnasium."""
