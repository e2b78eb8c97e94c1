"""What `estimator-heads score` does: read a file, run an export, and write a CSV file."""
