"""Only the code that was imported is converted, wherever its source is kept."""

import ast
import importlib.util
import os
import posixpath
import sys
import textwrap

import pytest

import kerasutils as ku
from kerasutils._autograph.rewrite import internals
from tests.helpers import BACKEND, PYTHONPATH

ORIGINAL = """
import math

def scale(x, by=2):
    try:
        x = x * by
    except TypeError:
        pass
    return [y + 1 for y in (math.floor(x),) if y in {2, 4}]

def caller(x):
    return scale(x)
"""
EDITS = {
    "constant": ("y + 1", "y + 7"),
    "type of a constant": ("y + 1", "y + 1.0"),
    "operator": ("x * by", "x - by"),
    "name": ("floor", "trunc"),
    "set": ("{2, 4}", "{2, 5}"),
    "parameters": ("x, by=2", "by, x=2"),
    "handler": ("TypeError", "NameError"),
    "broken": ("try:", "try"),
}


def imported(path, source):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_the_import_is_never_run_whatever_its_date(edit, tmp_path):
    module = imported(path := tmp_path / "edited.py", ORIGINAL)
    path.write_text(ORIGINAL.replace(*EDITS[edit]))
    os.utime(path, (0, 0))
    with pytest.raises(ValueError, match=r"edited.py:4\) was compiled from"):
        ku.autograph(module.scale)
    assert ku.autograph(lambda: module.scale(2))() == [5]


def test_a_function_that_has_only_moved_still_converts(tmp_path):
    module = imported(path := tmp_path / "moved.py", ORIGINAL)
    path.write_text("# A comment.\n\n" + ORIGINAL.replace("x * by", "(x *\n by)"))
    assert ku.autograph(module.scale)(2) == [5]


def test_a_helper_is_converted_from_the_text_that_was_read_before_an_edit(tmp_path):
    source = "import sys\ndef own():\n return sys._getframe().f_code\ndef caller():\n return own()"
    module = imported(path := tmp_path / "helpers.py", source)
    caller = ku.autograph(module.caller)
    path.write_text("")
    sys.modules["linecache"].checkcache()
    assert caller() is not module.own()


def test_a_frozen_module_and_a_class_inside_a_function():
    def makes_a_class(is_wanted):
        if is_wanted:

            class Box:
                pass

        return Box.__qualname__

    assert ku.autograph(posixpath.basename)("a/b") == "b"
    assert ku.autograph(makes_a_class)(True) == makes_a_class(True)


def test_a_function_whose_asserts_pytest_has_rewritten():
    def checks(x):
        assert x > -1, "negative"
        return x

    tree = ast.parse("assert x")
    internals.rewrite_asserts_as_in(checks.__code__, globals(), tree, "assert x")
    assert ast.Assert not in map(type, ast.walk(tree))
    with pytest.raises(AssertionError, match=r"^negative$"):
        ku.autograph(checks)(-5)


def test_the_class_that_autoreload_makes_is_known_by_its_name():
    class Real:
        def call(self):
            return super()

    code = Real.call.__code__
    assert not internals.has_temporary_class(code)
    assert internals.has_temporary_class(code.replace(co_qualname="__autoreload_class__.call"))


# The rest runs in a real kernel. `sign` converts if a symbolic tensor gets through it.

START = """
import keras, kerasutils as ku
from keras import ops

class Runs(keras.Layer):
    def call(self, x):
        return self.function(x)

def check(function, scale):
    layer = Runs()
    layer.function = function
    x = keras.Input((1,))
    assert keras.Model(x, layer(x)).predict_on_batch(-ops.ones((1, 1))).item() == scale
"""
FUNCTION = """
def helper(x):
    return x if ops.sum(x) > 0 else -x * {scale}

@ku.autograph
def sign(x):
    if ops.sum(x) < 9: x = helper(x)
    return x
"""
CLASS = """
class Base:
    def sign(self, x):
        return x * 1

class Signs(Base):
    SCALE = 1

    @ku.autograph
    def sign(self, x):
        return x if ops.sum(x) > 0 else -super().sign(x) * {scale} * Signs.SCALE
"""


class Kernel:
    def __init__(self, client):
        self.client = client

    def run(self, cell, fails=False):
        reply = self.client.execute(textwrap.dedent(cell), reply=True, timeout=240)["content"]
        assert (reply["status"] == "error") == fails, "\n".join(reply.get("traceback", ()))

    def debug(self, command, **arguments):
        request = {"type": "request", "seq": 1, "command": command, "arguments": arguments}
        self.client.control_channel.send(self.client.session.msg("debug_request", request))
        reply = self.client.control_channel.get_msg(timeout=240)["content"]
        assert reply["success"], reply
        return reply.get("body")


@pytest.fixture(scope="module")
def kernel():
    manager = pytest.importorskip("jupyter_client.manager")
    environment = os.environ | {"KERAS_BACKEND": BACKEND, "PYTHONPATH": PYTHONPATH}
    process, client = manager.start_new_kernel(startup_timeout=240, env=environment)
    try:
        (kernel := Kernel(client)).run(START)
        yield kernel
    finally:
        client.stop_channels()
        process.shutdown_kernel(now=True)


@pytest.mark.slow
@pytest.mark.backends("jax", reason="finding the source is the same on each, and JAX always traces")
class TestInAKernel:
    def test_after_a_traceback(self, kernel):
        kernel.run("undefined_name", fails=True)
        kernel.run(FUNCTION.format(scale=2))
        kernel.run("sign('text')", fails=True)
        kernel.run(FUNCTION.format(scale=3) + "check(sign, 3)")

    @pytest.mark.parametrize(("magic", "scale"), [("time", 4), ("capture", 5), ("prun -q", 6)])
    def test_in_a_cell_magic(self, kernel, magic, scale):
        kernel.run(f"%%{magic}\n%pwd\n{FUNCTION.format(scale=scale)}")
        kernel.run(f"check(sign, {scale})")

    def test_a_class_that_is_defined_again(self, kernel):
        for scale in (2, 3, 2):
            kernel.run(CLASS.format(scale=scale))
            kernel.run(f"check(Signs().sign, {scale})")

    @pytest.mark.parametrize("mode", ["2", "2 --full"])
    def test_with_autoreload(self, kernel, tmp_path, mode):
        name = f"reloaded_{len(mode)}"

        def write(scale):
            head = "import kerasutils as ku\nfrom keras import ops\n"
            text = head + FUNCTION.replace("< 9", "< 9 * {scale}") + CLASS
            (path := tmp_path / f"{name}.py").write_text(text.format(scale=scale))
            os.utime(path, (4e9 + scale,) * 2)

        write(2)
        kernel.run(f"%load_ext autoreload\n%autoreload {mode}")
        kernel.run(f"import sys; sys.path.append({str(tmp_path)!r})")
        kernel.run(f"from {name} import sign, Signs\nsigns = Signs()")
        for scale in (2, 3, 4):
            write(scale)
            kernel.run(f"check(sign, {scale}); check(signs.sign, {scale})")
        kernel.run("%autoreload 0")

    def test_under_the_debugger(self, kernel):
        kernel.debug("initialize", clientID="test", adapterID="test", pathFormat="path")
        kernel.debug("attach")
        cell = "%pwd\n" + FUNCTION.format(scale=7)
        assert os.path.exists(kernel.debug("dumpCell", code=cell)["sourcePath"])
        kernel.debug("configurationDone")
        kernel.run(cell)
        kernel.run("import linecache; linecache.clearcache(); check(sign, 7)")
        kernel.debug("disconnect", restart=False, terminateDebuggee=True)
