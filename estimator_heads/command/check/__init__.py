"""`estimator-heads check`: `uses` reads a program, `probe` looks its names up, `report` tells."""
