"""Each private name that the export writers lean on still means what we take it to mean."""

import tomllib

import numpy as np
import pytest

import kerasutils as ku
from kerasutils.export._onnx import files
from tests.helpers import BACKEND, ROOT, Fn, run_python


def export_with_torch(function, size=2):
    import torch

    from kerasutils.export._torch.programs import Module

    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(Module(function), (torch.ones(size, 3),), dynamic_shapes=dynamic)


@pytest.mark.backends("torch")
def test_a_size_can_be_retyped_and_knows_its_symbol_and_guards():
    import torch

    from kerasutils.export._torch import internals

    class Marked(torch.SymInt):
        pass

    def call(x):
        size = internals.retyped(x.shape[0], Marked)
        internals.assume(size != 5)
        seen.extend([type(size), internals.symbol_of(size)])
        seen.extend(internals.guards_of(size))
        return x + 1

    seen = []
    with internals.sizes_may_be_1():
        export_with_torch(call, size=1)
    kind, symbol, guard = seen
    assert (kind, str(guard.fact)) == (Marked, f"Ne({symbol}, 5)")
    assert isinstance(guard, internals.Guard)
    assert guard.file == internals.__file__


@pytest.mark.backends("tensorflow")
def test_tf2onnx_freezes_inlines_and_optimizes_in_steps():
    import tensorflow as tf

    from kerasutils.export._tensorflow import internals

    tf2onnx, weight = pytest.importorskip("tf2onnx"), tf.Variable(2.0)
    function = tf.function(lambda x: tf.identity(x * (weight + 1)), autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec([]))
    ends = [concrete.inputs[0].name], [concrete.outputs[0].name]
    frozen = internals.with_constant_variables(concrete, *ends)
    with tf.Graph().as_default():
        frozen = internals.inlined(frozen, *ends)
    assert {node.op for node in frozen.node} == {"Placeholder", "Const", "Mul", "Identity"}
    assert len(internals.graph_of_function(concrete.function_def).outputs) == 1
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        converted = tf2onnx.tfonnx.process_tf_graph(
            graph, input_names=ends[0], output_names=ends[1]
        )
    nodes = internals.optimized(converted).get_nodes()
    assert all(isinstance(node, internals.node_class()) for node in nodes)
    assert [node.type for node in nodes].count("Mul") == 1


@pytest.mark.backends("jax")
def test_jax2onnx_passes_our_operator_on_only_while_asked_to():
    from kerasutils.export._jax import onnx_internals
    from kerasutils.export._jax.onnx_writer import side_effects_undone

    def call(x):
        return onnx_internals.record("Ours", [x], [((2,), np.int32)], {"option": 3})

    jax2onnx = pytest.importorskip("jax2onnx")
    with side_effects_undone():
        with onnx_internals.converting_our_operators():
            (node,) = jax2onnx.to_onnx(call, [(1,)]).graph.node
        with pytest.raises(NotImplementedError):
            jax2onnx.to_onnx(call, [(1,)])
    assert (node.domain, node.op_type, node.attribute[0].i) == ("kerasutils", "Ours", 3)


@pytest.mark.backends("jax")
def test_jax2onnx_converts_a_disguised_op_as_itself():
    import jax

    from kerasutils.export._jax import onnx_internals
    from kerasutils.export._jax.onnx_writer import side_effects_undone

    jax2onnx = pytest.importorskip("jax2onnx")
    (equation,) = jax.make_jaxpr(jax.lax.sin)(np.float32([1])).eqns
    with side_effects_undone(), onnx_internals.converting_our_operators():
        model = jax2onnx.to_onnx(lambda x: onnx_internals.disguised(equation, x), [(1,)])
    assert [node.op_type for node in model.graph.node] == ["Sin"]


@pytest.mark.slow
@pytest.mark.backends("jax")
def test_jax2onnx_builds_no_examples_for_us_and_has_all_its_plugins_for_others():
    pytest.importorskip("jax2onnx")
    code = """
import sys, jax, jax2onnx
from kerasutils.export._jax.onnx_internals import converting_our_operators
with converting_our_operators():
    jax2onnx.to_onnx(jax.lax.sin, [(1,)])
print("jax2onnx.plugins.equinox" in sys.modules)
jax2onnx.to_onnx(jax.lax.sin, [(1,)])
print("jax2onnx.plugins.equinox" in sys.modules)
"""
    assert run_python("-c", code).stdout.split() == ["False", "True"]


@pytest.mark.backends("jax", "tensorflow")
@pytest.mark.parametrize("installed", ["0.16.1", "2.0.0rc1"])
def test_a_converter_of_another_version_is_told_which_work(installed, tmp_path, monkeypatch):
    name = "jax2onnx" if BACKEND == "jax" else "tf2onnx"
    pytest.importorskip(name)
    monkeypatch.setattr("importlib.metadata.version", lambda _: installed)
    with pytest.raises(ImportError, match=f"{name} {installed} is installed") as error:
        ku.export_model(Fn(lambda x: x + 1), tmp_path / "m.onnx", np.ones((2, 1)), format="onnx")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert name + files.SUPPORTED[name] in extras[f"onnx-{BACKEND}"]
    assert f'pip install "{name}{files.SUPPORTED[name]}"' in str(error.value)
