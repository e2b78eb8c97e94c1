"""Heads in Keras models and in eager training loops."""
