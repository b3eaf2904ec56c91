"""Whole episodes in machine code, with the policy fused in."""
