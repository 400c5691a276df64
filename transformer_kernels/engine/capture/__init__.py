"""Makes plans: by recording a library's layer, or by hand for torch's own."""
