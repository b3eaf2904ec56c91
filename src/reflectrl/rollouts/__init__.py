"""Playing episodes for given policies and seeds, on the fastest back end that fits the task."""
