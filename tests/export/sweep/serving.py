"""Running files in a process of their own, since a runtime may die of an input."""

import faulthandler
import functools
import os
import pickle
import subprocess
import sys

import numpy as np

import kerasutils as ku


def serve_apart(path, batches):
    """Give each batch's outputs, or the text of its error. Give None if the process died."""
    server = _server()
    try:
        pickle.dump((path, batches), server.stdin)
        server.stdin.flush()
        return pickle.load(server.stdout)
    except (EOFError, BrokenPipeError):
        _server.cache_clear()
        server.wait()
        return None


@functools.cache
def _server():
    return subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )


def _serve(path, batches):
    served, load = {}, functools.cache(lambda: ku.load_export(path))
    for kind, arrays in batches.items():
        faulthandler.dump_traceback_later(60, exit=True)  # A call that never ends is a fault too.
        try:
            served[kind] = [np.asarray(y) for y in load().flat_outputs(*arrays)]
        except Exception as error:  # Each runtime has its own.
            served[kind] = str(error)
    faulthandler.cancel_dump_traceback_later()
    return served


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The runtimes print.
    while sys.stdin.buffer.peek():
        pickle.dump(_serve(*pickle.load(sys.stdin.buffer)), answers)
        answers.flush()
