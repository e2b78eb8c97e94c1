"""Every pair of features, beside eager Keras."""
