"""`generate`'s greedy search and sampling, with a step that runs the model's kernels alone."""
