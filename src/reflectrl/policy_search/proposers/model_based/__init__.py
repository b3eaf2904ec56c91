"""Model-based planning, for tasks that need more than one mode of control."""
