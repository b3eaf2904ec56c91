"""Child processes and the messages to and from them: one way for simulators, reward code and a study's runs."""
