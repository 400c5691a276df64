"""Binds a plan to a layer, guards it and runs it."""
