"""The backend of `torch.compile`, which puts our kernels into the graph of anybody's code."""
