"""Text tasks for a language-model agent, all behind one protocol."""
