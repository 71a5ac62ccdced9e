"""Hides one private name at a time, each in a fork, and prints which features still work."""

import json
import os
import pkgutil
import traceback

import keras
import numpy as np
from keras import ops

X = np.float32([[1, 2], [3, 4]])


def features(ku):
    """Each of these gives `X + 1`."""
    x = ops.array(X)
    yield "a Python bool", lambda: ku.smart_cond(True, lambda: x + 1, lambda: x)
    yield "a tensor predicate", lambda: ku.smart_cond(x[0, 0] > 0, lambda: x + 1, lambda: x)
    yield "a loop", lambda: ku.smart_while(lambda y: y[0, 0] < 2, lambda y: y + 1, x)
    yield "at", lambda: ku.at(x)[:].add(1)
    yield "a pattern", lambda: ku.rearrange(ops.transpose(x), "a b -> b a") + 1
    yield "a layer", lambda: ku.layers.Cond(keras.layers.Rescaling(1, 1))(x, pred=True)


def outcome_of(feature):
    try:
        return "works" if (ops.convert_to_numpy(feature()) == X + 1).all() else "wrong"
    except Exception as error:
        return "refuses" if "needs a private name" in str(error) else repr(error)


def in_a_fork(hidden):
    """Give the names that were looked up, and the outcome of each feature."""
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        with os.fdopen(reader) as pipe:
            return json.load(pipe)
    asked, resolve = [], pkgutil.resolve_name

    def resolve_unless_hidden(path):
        asked.append(path)
        return resolve(f"{path}_moved" if path == hidden else path)

    try:
        pkgutil.resolve_name = resolve_unless_hidden
        import kerasutils as ku

        outcomes = {name: outcome_of(feature) for name, feature in features(ku)}
        os.write(writer, json.dumps([asked, outcomes]).encode())
    except Exception:
        traceback.print_exc()
    os._exit(0)


if __name__ == "__main__":
    print(json.dumps({name: in_a_fork(name)[1] for name in in_a_fork(None)[0]}))
