"""For each step, the straight call of its kernel and of its gradient's."""
