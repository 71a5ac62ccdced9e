"""What folding needs from TensorFlow's private API."""

import tensorflow as tf

from kerasutils._compat.upstream import private_names_of

with private_names_of("tensorflow", ">=2.20,<2.23"):
    # Nothing public tells which outer tensor a placeholder of a function stands for.
    _FuncGraph = tf.__internal__.FuncGraph
    _captures = _FuncGraph.captures.fget


def captures_of(graph: tf.Graph) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Give each outer tensor that `graph` reads, with the placeholder that stands for it."""
    return _captures(graph) if isinstance(graph, _FuncGraph) else []
