"""What a problem is: the `Model`, and its functions at given parameters."""
