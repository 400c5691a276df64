"""A step of generation as one straight line of calls: its plans, its trace, and a CPU's tapes."""
