"""What TensorFlow's private API says of the derivatives that are being recorded."""

from kerasutils._compat.upstream import private_name

# Nothing public tells that a `GradientTape` or a `ForwardAccumulator` is open.
is_tape_recording = private_name(
    "tensorflow.python.eager.record:could_possibly_record", ">=2.20,<2.23"
)
