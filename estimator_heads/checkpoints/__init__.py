"""What the runner and the plain loop agree on about checkpoints."""
