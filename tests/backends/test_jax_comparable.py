"""Comparing a symbolic size gives the same thing whoever asks, and freezes no branch."""

import operator

import numpy as np
import pytest
from keras import ops

import kerasutils as ku

pytestmark = pytest.mark.backends("jax", reason="it is about JAX's symbols")


def exported(function):
    import jax

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, m"), "float32")
    return jax.export.export(jax.jit(function))(spec).call


@pytest.mark.parametrize("module", ["jax.lax", "users"])
def test_a_comparison_is_read_at_run_time_whoever_makes_it(module):
    compare = eval("lambda test, a, b: test(a, b)", {"__name__": module})
    tests = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]

    def answers(x):
        n, m = ku.dim_size(x, 0), ku.dim_size(x, 1)
        found = [compare(test, *pair) for test in tests for pair in ((n, 3), (4, n + 1), (n, m))]
        found += [
            (n > 2) & (m > 2),
            ops.logical_not(n == 3) | (x[0, 0] > 5),
            (x[0, 0] > 0) & (n < 3),
            n >= 1,
        ]
        size = ops.size(ops.reshape(x, (m * n,)))
        return ops.stack([ops.convert_to_tensor(y) for y in found]), ku.smart_cond(
            n > 3, lambda: size, lambda: -size
        )

    run = exported(answers)
    for x in (np.ones((n, 3), "float32") for n in (2, 3, 4)):
        (found, size), expected = run(x), answers(x)
        assert (found.dtype, found.tolist(), size) == (bool, expected[0].tolist(), expected[1])


@pytest.mark.parametrize("test", [operator.eq, operator.ne, operator.gt])
def test_python_s_own_if_on_it_is_an_error(test):
    with pytest.raises(Exception, match="inconclusive"):
        exported(lambda x: x if test(ku.dim_size(x, 0), 4) else -x)
