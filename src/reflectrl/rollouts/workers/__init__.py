"""Any environment, in processes of its own, so that a crash or a hang costs one policy and no more."""
