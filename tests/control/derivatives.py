"""Each framework's own transformations, as functions from a function of one tensor to another."""

from keras import ops

from tests.helpers import BACKEND

if BACKEND == "tensorflow":
    import tensorflow as tf

    def gradient(function):
        def differentiated(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                total = tf.reduce_sum(function(x))
            return tf.convert_to_tensor(tape.gradient(total, x))

        return differentiated

    def tangent(function):
        def differentiated(x):
            with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
                y = function(x)
            return accumulator.jvp(y)

        return differentiated

    functional_gradient = gradient
    COMPILERS = {
        "eager": lambda function: function,
        "graph": lambda function: tf.function(function, autograph=False),
        "xla": lambda function: tf.function(function, autograph=False, jit_compile=True),
    }
elif BACKEND == "jax":
    import jax

    def gradient(function):
        return jax.grad(lambda x: ops.sum(function(x)))

    def tangent(function):
        return lambda x: jax.jvp(function, [x], [ops.cos(x)])[1]

    functional_gradient = gradient
    COMPILERS = {"eager": lambda function: function, "xla": jax.jit}
else:
    import torch

    def gradient(function):
        def differentiated(x):
            x = x if x.requires_grad else x.detach().requires_grad_()
            return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

        return differentiated

    def tangent(function):
        return lambda x: torch.func.jvp(function, (x,), (torch.cos(x),))[1]

    def functional_gradient(function):
        return torch.func.grad(lambda x: function(x).sum())

    COMPILERS = {"eager": lambda function: function}
