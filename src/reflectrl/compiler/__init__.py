"""Programs in the subset as machine code and as C, through one typed IR."""
