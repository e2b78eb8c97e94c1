"""The `Head` base classes, and one file for each head."""
