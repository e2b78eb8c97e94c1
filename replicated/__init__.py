"""Runs one `model_fn` on several devices."""
