"""Search for the numbers of a small policy: R2PO, ProPS, their ablations and `auto`."""
