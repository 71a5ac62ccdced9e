"""The parts of the TensorFlow backend."""
