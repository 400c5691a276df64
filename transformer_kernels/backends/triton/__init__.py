"""Triton kernels, each beside its launcher. Tile sizes come from tile_choice.py."""
