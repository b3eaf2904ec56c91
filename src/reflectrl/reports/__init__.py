"""The HTML pages of runs and controllers, and logging to TensorBoard."""
