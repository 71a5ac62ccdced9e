"""Working out a graph tensor's value without running or changing the graph.

`walk` visits each op once, `rules` says what is known of an op's outputs, and `kernels` computes
them with TensorFlow's own kernels, so that they are what the graph would compute.
"""

from kerasutils.backends.tensorflow.folding.walk import fold

__all__ = ["fold"]
