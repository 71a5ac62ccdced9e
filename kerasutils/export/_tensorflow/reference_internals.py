"""Running the live model on TensorFlow, which has no public way to hear of each eager op."""

import contextlib
from collections.abc import Iterator
from typing import Any

from kerasutils._compat.upstream import private_names_of
from kerasutils.export import portable
from kerasutils.export.portable import Work


class Reference(portable.Reference):
    @contextlib.contextmanager
    def metering(self, work: Work) -> Iterator[None]:
        with private_names_of("tensorflow", ">=2.18,<2.23"):
            from tensorflow.python.framework.op_callbacks import add_op_callback, remove_op_callback

        def count(op: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
            work.add_step(max((y.shape.num_elements() or 0 for y in outputs), default=0))

        with contextlib.ExitStack() as stack:
            if not work.is_unlimited:
                add_op_callback(count)  # For this thread alone.
                stack.callback(remove_op_callback, count)
            yield
