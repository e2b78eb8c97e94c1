"""What all heads share: the base classes, the checks of their input, and the train op."""
