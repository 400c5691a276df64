"""Triton kernels, each beside its launcher. Tile sizes come from tiles.json."""
