"""A call of inference that repeats is captured once as a CUDA graph, and then replayed."""
