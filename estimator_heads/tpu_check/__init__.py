"""Checks, without a TPU, that a `model_fn` would run on one."""
