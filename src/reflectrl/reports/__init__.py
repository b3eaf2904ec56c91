"""The HTML reports of runs and controllers, and logging to TensorBoard."""
