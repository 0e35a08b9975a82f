"""Optimisers and samplers. They see a `Loss` in a box, and nothing of Gaussian processes."""
