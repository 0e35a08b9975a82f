"""Parameters: their ranges, the defaults that pieces propose, and trees of their values."""
