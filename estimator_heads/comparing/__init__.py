"""`eh.compare`: two models on the same rows."""
