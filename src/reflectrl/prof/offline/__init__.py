"""Learning a policy from labelled transitions. Only `plan` can be imported without torch."""
