"""What each torchlike function adds, eagerly, to the `keras.ops` call under it."""

from keras import ops

from benchmarks.timing import Row, race
from kerasutils import torchlike as t


def measure():
    x = ops.ones((32, 32))
    pairs = {
        "add": (lambda: t.add(x, x), lambda: ops.add(x, x)),
        "mul by a number": (lambda: t.mul(x, 2.0), lambda: ops.multiply(x, 2.0)),
        "div": (lambda: t.div(x, x), lambda: ops.divide(x, x)),
        "sqrt": (lambda: t.sqrt(x), lambda: ops.sqrt(x)),
        "clamp": (lambda: t.clamp(x, 0.0, 1.0), lambda: ops.clip(x, 0.0, 1.0)),
        "matmul": (lambda: t.matmul(x, x), lambda: ops.matmul(x, x)),
        "sum": (lambda: t.sum(x, 1), lambda: ops.sum(x, 1)),
        "mean": (lambda: t.mean(x, 1), lambda: ops.mean(x, 1)),
        "max": (lambda: t.max(x), lambda: ops.max(x)),
        "max with dim": (lambda: t.max(x, 1), lambda: (ops.max(x, 1), ops.argmax(x, 1))),
        "softmax": (lambda: t.softmax(x, 1), lambda: ops.softmax(x, 1)),
        "cat": (lambda: t.cat([x, x], 1), lambda: ops.concatenate([x, x], 1)),
        "stack": (lambda: t.stack([x, x]), lambda: ops.stack([x, x])),
        "chunk": (lambda: t.chunk(x, 2), lambda: ops.split(x, 2)),
        "flatten": (lambda: t.flatten(x), lambda: ops.reshape(x, (-1,))),
        "zeros": (lambda: t.zeros(32, 32), lambda: ops.zeros((32, 32))),
    }
    for name, pair in pairs.items():
        yield Row(f"torchlike {name}", "keras.ops", *race(*pair), 1.2)
