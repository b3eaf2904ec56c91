"""The run folder, its journal, and what every job shares."""
