"""The launcher puts this folder on a program's `PYTHONPATH`, for its `sitecustomize`."""
