"""The modes of a `model_fn`, and the two kinds of spec that it may return."""
