"""Plain Python control flow stays a real branch or loop in an export."""

import keras
import pytest
from keras import ops

import kerasutils as ku
from tests.autograph import algorithms
from tests.autograph import test_programs as programs
from tests.autograph import test_recurrences as recurrences
from tests.autograph.tracing import assert_same_numbers
from tests.export.runtimes import onnx_first
from tests.helpers import Fn, assert_close, randn


def by_length(x):
    if ops.shape(x)[0] > 100_000:
        return x * 2
    return x + 1 if ops.shape(x)[0] == 5 else x


@pytest.mark.parametrize(
    "program",
    [
        by_length,
        programs.return_from_a_while,
        *(
            pytest.param(program, marks=pytest.mark.slow)
            for program in (
                programs.list_with_exits,
                programs.augmented,
                programs.among_lengths,
                programs.chain,
                programs.extremes,
                programs.halving,
                programs.over_rows,
                programs.over_a_size,
            )
        ),
    ],
    ids=lambda program: program.__name__,
)
@onnx_first
def test_it_serves_every_path(export, program):
    serve = export(keras.Sequential([keras.Input((2,)), Fn(ku.autograph(program))]), randn(3, 2))
    for x in [
        *programs.INPUTS,
        randn(5, 2),
        randn(6, 2),
        *[randn(100_001, 2)] * (program is by_length),
    ]:
        assert_close(serve(x), program(ops.convert_to_tensor(x)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("program", programs.BY_LENGTH, ids=lambda program: program.__name__)
def test_a_loop_takes_as_many_steps_as_in_python(export, program):
    serve = export(keras.Sequential([keras.Input((2,)), Fn(ku.autograph(program))]), randn(5, 2))
    for x in (randn(rows, 2) for rows in (1, 2, 3, 4, 9)):
        assert_close(serve(x), program(ops.convert_to_tensor(x)), 1e-4)


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("format", ["onnx"])
def test_one_export_leaves_no_function_in_the_way_of_the_next(export):
    x = randn(5, 2)
    for program in (programs.over_rows, programs.over_a_size):
        model = keras.Sequential([keras.Input((2,)), Fn(ku.autograph(program))])
        assert_close(export(model, randn(3, 2))(x), model(x), 1e-4)


@pytest.mark.parametrize("format", ["onnx"])
@pytest.mark.slow
@pytest.mark.parametrize("algorithm", algorithms.ALGORITHMS)
def test_an_algorithm_equals_numpy(export, algorithm):
    layer = Fn(ku.autograph(lambda x: algorithm(ops, x[0])[None]))
    model = keras.Sequential([keras.Input((None, 5), 1), layer])
    axes, sizes = {0: None, 1: "length"}, {"length": [1, 4, 5, 7]}
    # Below -87, `exp` is 0 on TensorFlow and a subnormal number in onnxruntime, so a box is kept.
    values = {"input_0": (-80, 80)} if algorithm is algorithms.non_maximum_suppression else None
    serve = export(model, randn(1, 5, 5), dynamic_axes=axes, sizes=sizes, values=values)
    for x in algorithms.INPUTS:
        assert_same_numbers(serve(x[None])[0], algorithms.expected(algorithm, x))


@pytest.mark.parametrize("format", ["onnx"])
@pytest.mark.parametrize(
    "program",
    [
        pytest.param(
            program, marks=[pytest.mark.slow] * (program is not recurrences.by_last_output)
        )
        for program in recurrences.PROGRAMS
    ],
)
@pytest.mark.slow_on("torch")
def test_a_list_grows_as_in_python(export, program):
    model = keras.Sequential([keras.Input((2,)), Fn(ku.autograph(program))])
    serve = export(model, randn(3, 2), sizes={"batch": [1, 3, 4]})
    for x in (randn(rows, 2) for rows in (1, 4)):
        assert_close(serve(x), program(ops.convert_to_tensor(x)), 1e-4)


@pytest.mark.slow_on("tensorflow", "torch")
@pytest.mark.parametrize("format", ["onnx"])
def test_a_counter_may_start_at_a_size(export):
    def fill(x):
        row, position = ops.zeros((1, 5)), ku.dim_size(x, 1)
        while position < 5:
            row = ops.slice_update(row, [0, position], ops.ones((1, 1)))
            position += 1
        return row + 0 * x[:, :1]

    model = keras.Sequential([keras.Input((None,), 1), Fn(ku.autograph(fill))])
    assert export(model, randn(1, 3))(randn(1, 2)).tolist() == [[0, 0, 1, 1, 1]]
