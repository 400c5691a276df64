"""The `tune` command: it finds the fastest tiles and routes for this hardware, and stores them."""
