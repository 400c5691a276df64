"""`cuda_graphs=True`: a call of inference that repeats is captured once and then replayed."""
