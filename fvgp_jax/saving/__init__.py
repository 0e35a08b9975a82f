"""`save` and `load`: a versioned format without pickle, so that loading runs no code."""

from fvgp_jax.saving.archive import load, save

__all__ = ["load", "save"]
