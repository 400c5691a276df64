"""Rewrites of a plan: fusing, packing, decoding and the backward pass."""
