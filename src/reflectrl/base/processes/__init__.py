"""Child processes and their messages, shared by simulators, reward code and the runs of a study."""
