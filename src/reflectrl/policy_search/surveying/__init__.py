"""Planning on the steps that were seen, for tasks that need more than one mode of control."""
