"""Old names: those of `tf.estimator`, and the import paths of earlier releases."""
