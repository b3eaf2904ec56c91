"""Studies: every combination of task, method and seed, with the tables that compare them."""
