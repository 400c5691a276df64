"""Compares an accelerated model with the original, on the user's own input."""
