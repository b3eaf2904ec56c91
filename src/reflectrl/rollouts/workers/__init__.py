"""The general back end: any environment and any policy, with the simulator's failures told from the policy's."""
