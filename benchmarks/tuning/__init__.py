"""Sweeps tiles and routes, and writes the tables that the library reads."""
