"""Fine-tuning of language-model agents: R3L and its baselines."""
