"""What one copy of a model knows of the others, under towers, strategies and TPU shards."""
