"""Sources of candidates. Each is a `core.proposer.Proposer`, and plays no episode itself."""
