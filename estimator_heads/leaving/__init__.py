"""`eh.to_keras`: a canned model as plain Keras."""
