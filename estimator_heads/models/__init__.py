"""Canned estimators, and what they are made of: feature columns, networks and v1 heads."""
