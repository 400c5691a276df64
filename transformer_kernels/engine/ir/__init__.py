"""What a plan is made of: steps, the values that they read, and masks."""
