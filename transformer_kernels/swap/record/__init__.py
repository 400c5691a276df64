"""Reads a layer by running a dummy of it, and turns what it did into a plan."""
