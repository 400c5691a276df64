"""Runs a layer from its plan: a small compiler, whose folders are its stages."""
