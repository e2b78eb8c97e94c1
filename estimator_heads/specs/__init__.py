"""What a `model_fn` returns, and the train op and metric ops inside it."""
