"""Whether the critic is misled by the worst rollout that it is shown."""
