"""Episodes from policies and seeds, on the fastest back end that fits the task."""
