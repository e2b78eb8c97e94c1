"""An Estimator that runs a `model_fn` on any TensorFlow from 2.15 on."""
