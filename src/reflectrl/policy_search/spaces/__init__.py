"""What a vector of the search means for a policy."""
