"""Runs a layer from its plan. `tk.nn` writes its plans by hand, and `accelerate` records them."""
