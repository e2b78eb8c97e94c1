"""An Estimator for every TensorFlow from 2.15 on."""
