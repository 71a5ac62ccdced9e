"""The one hook into Keras's trainer, and the only patch that outlasts a call.

Compiled code cannot always raise, and a step that does raise leaves the model half updated, or on
JAX with no weights at all. Keras has no place for a layer to mend that: a callback has to be passed
by the user, and runs too late. So importing kerasutils wraps two sets of the trainer's methods:

- `make_train_function` and its two siblings run each step under a `StepGuard`;
- `fit`, `evaluate`, `predict` and `export` publish their arguments as the `current_run`.

A model that makes no check compiles to the program that it would without the hook.
tests/compat/test_trainer_hook.py fails if a name that is used here moves.
"""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras

from kerasutils._compat.keras_internals import (
    flatten_layers,
    global_seed_variables,
    unstacked_batches_type,
)
from kerasutils._compat.patching import Wrapping, swapped, wrapped


class Run(NamedTuple):
    """One call of `fit`, `evaluate`, `predict` or `export`."""

    method: str
    model: keras.Model
    arguments: dict[str, Any]  # By name, with the defaults.
    exits: contextlib.ExitStack  # Closed when the call ends.
    outer: "Run | None"  # Such as the `fit` that this `evaluate` validates.


_run: ContextVar[Run | None] = ContextVar("kerasutils.run", default=None)
current_run = _run.get

# Each is shown a run before it starts, and may replace an argument, or raise.
before_runs: list[Callable[[Run], None]] = []


class StepGuard:
    """Stands around the steps of one of a model's functions. This base changes nothing.

    Args:
        model: The model whose function it is.
        kind: "train", "test" or "predict".
    """

    def __init__(self, model: keras.Model, kind: str) -> None:
        self.model, self.kind = model, kind

    def trainer(self) -> Any:
        """Give the model for Keras to make the function from: itself, or a `GuardedTrainer`."""
        return self.model

    def step(self, step: Callable, *arguments: Any) -> Any:
        """Run or trace the model's `train_step` or the like, for a `GuardedTrainer`."""
        return step(*arguments)

    def execute(self, function: Callable, *arguments: Any) -> Any:
        """Call the function that Keras made, which takes up to `steps_per_execution` steps."""
        return function(*arguments)


class GuardedTrainer:
    """Acts as a model, except that its steps go through a guard."""

    def __init__(self, guard: StepGuard) -> None:
        vars(self)["guard"] = guard

    def __getattr__(self, name: str) -> Any:
        return getattr(self.guard.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.guard.model, name, value)

    def train_step(self, *arguments: Any) -> Any:
        return self.guard.step(self.guard.model.train_step, *arguments)

    def test_step(self, *arguments: Any) -> Any:
        return self.guard.step(self.guard.model.test_step, *arguments)

    def predict_step(self, *arguments: Any) -> Any:
        return self.guard.step(self.guard.model.predict_step, *arguments)

    def _get_state_sharding_spec(self) -> tuple[list, ...]:
        """On JAX, the guard passes one more value after the non-trainable variables."""
        trainable, others, *rest = self.guard.model._get_state_sharding_spec()
        return trainable, [*others, None], *rest


class _GuardedFunction:
    def __init__(self, guard: StepGuard, function: Callable) -> None:
        self._guard, self.__wrapped__ = guard, function

    def __call__(self, *arguments: Any) -> Any:
        return self._guard.execute(self.__wrapped__, *arguments)

    def __getattr__(self, name: str) -> Any:
        """On TensorFlow, `predict_function` has the methods of a `tf.function`."""
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


def install(make_guard: Callable[[keras.Model, str], StepGuard]) -> None:
    """Put the hook in place, for all models."""
    for kind in ("train", "test", "predict"):
        _wrap(f"make_{kind}_function", functools.partial(_guarding, make_guard, kind))
    for method in ("fit", "evaluate", "predict", "export"):
        _wrap(method, _published)


def _wrap(name: str, wrap: Callable[[Callable], Callable]) -> None:
    # A backend that cannot train, such as NumPy, lacks some of these.
    for trainer in [kind for kind in keras.Model.__mro__ if name in vars(kind)][:1]:
        method = getattr(trainer, name)
        setattr(trainer, name, functools.wraps(method)(wrap(method)))


def _guarding(make_guard: Callable, kind: str, make_function: Callable) -> Callable:
    name = f"{kind}_function"

    def make_guarded(model: keras.Model, force: bool = False) -> Any:
        if getattr(model, name, None) is not None and not force:
            return make_function(model)
        try:
            guard = make_guard(model, kind)
        except ImportError:  # A private name has moved. Only a check fails, and says so itself.
            return make_function(model, force)
        result = make_function(guard.trainer(), force)
        setattr(model, name, _GuardedFunction(guard, getattr(model, name)))
        return result

    return make_guarded


def _published(method: Callable) -> Callable:
    signature = inspect.signature(method)

    def run_published(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(model, *args, **kwargs)
        bound.apply_defaults()
        with contextlib.ExitStack() as exits:
            run = Run(method.__name__, model, bound.arguments, exits, current_run())
            exits.callback(_run.reset, _run.set(run))
            for prepare in before_runs:
                prepare(run)
            try:
                return method(*bound.args, **bound.kwargs)
            except Exception:
                _swap_averages_back(run)
                raise

    return run_published


def _swap_averages_back(run: Run) -> None:
    """`SwapEMAWeights` puts the trained weights back only at the end, which an error skips."""
    given = run.arguments.get("callbacks") if run.method != "fit" else None
    for callback in keras.tree.flatten(getattr(given, "callbacks", given)):
        if isinstance(callback, keras.callbacks.SwapEMAWeights):
            callback.on_test_end()


def executions(model: keras.Model, iterator: Iterable, singly: bool = False) -> Iterator[Any]:
    """Split what a trainer's function is given into what each call of compiled code gets.

    On JAX that may be several batches in a stack, unless they are asked for `singly`.
    """
    first, count = next(iterator := iter(iterator)), model.steps_per_execution
    unstacked: Any = keras.backend.backend() == "jax" and count > 1 and unstacked_batches_type()
    if not unstacked:
        return itertools.chain([first], itertools.islice(iterator, count - 1))
    if singly and not isinstance(first, unstacked):
        columns = [[None] * count if x is None else x for x in keras.tree.flatten(first)]
        rows = zip(*columns, strict=True)
        first = unstacked([keras.tree.pack_sequence_as(first, list(row)) for row in rows])
    return iter([unstacked([x]) for x in first] if isinstance(first, unstacked) else [first])


def whole_batch(model: keras.Model, batch: Any) -> Any:
    """Give one of the single `executions` in the form that `train_step` takes, on one device."""
    unstacked: Any = unstacked_batches_type() or ()
    if isinstance(batch, unstacked):
        return batch[0]
    if (strategy := getattr(model, "distribute_strategy", None)) is None:
        return batch

    def joined(x: Any) -> Any:
        parts = strategy.experimental_local_results(x)
        if parts[0] is None or hasattr(parts[0], "has_value"):
            return None  # `tf.data` has no None, so Keras sends an empty `Optional` for one.
        return parts[0] if len(parts) == 1 else keras.ops.concatenate(parts)

    return keras.tree.map_structure(joined, batch)


def hand_back_jax_state(model: keras.Model, kind: str, state: Sequence[list]) -> None:
    """Give `state` to the model's variables, which are empty while a JAX trainer holds it."""
    groups = ["trainable", "non_trainable", "optimizer", "metrics"]
    if kind != "train":
        groups.remove("optimizer")
    model._jax_state = {f"{name}_variables": x for name, x in zip(groups, state, strict=False)}
    model._jax_state_synced = False
    model.jax_state_sync()


def skip_weight_averaging() -> None:
    """Keep a JAX `fit` that the current error ends from replacing weights with their averages."""
    run, error = current_run(), sys.exception()
    while run is not None and run.method != "fit":
        run = run.outer
    if run is None or (optimizer := run.model.optimizer) is None:
        return
    finalize = optimizer.finalize_variable_values

    def finalize_unless_failed(variables: list) -> None:
        if sys.exception() is not error:  # A callback has caught it.
            finalize(variables)

    run.exits.enter_context(swapped(optimizer, "finalize_variable_values", finalize_unless_failed))


def forward_pass_state(model: keras.Model) -> list[keras.Variable]:
    """Give the variables that are no weights: statistics, seeds, counters and those of metrics.

    Frozen and quantized weights are in Keras's public list of non-trainable variables too.
    """
    weights: set[int] = set()
    for layer in flatten_layers(model):
        weights.update(map(id, layer._trainable_variables))
        if layer.quantization_mode or isinstance(layer, keras.layers.TorchModuleWrapper):
            weights.update(map(id, layer._non_trainable_variables))
    variables = [*model.variables, *model.metrics_variables, *global_seed_variables()]
    return list({id(v): v for v in variables if id(v) not in weights}.values())


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Give the model's optimizer, and any others that it or its layers keep, in containers too."""
    pending = [vars(layer) for layer in flatten_layers(model)]
    found: dict[int, Any] = {}
    while pending:
        if id(x := pending.pop(0)) not in found:
            found[id(x)] = x
            parts = x.values() if isinstance(x, dict) else x if isinstance(x, list | tuple) else ()
            pending += (y for y in parts if isinstance(y, dict | list | tuple | keras.Optimizer))
    return [x for x in found.values() if isinstance(x, keras.Optimizer)]


_on_assign: ContextVar[Callable | None] = ContextVar("kerasutils.on_assign", default=None)


@contextlib.contextmanager
def before_assigning(callback: Callable[[keras.Variable], None]) -> Iterator[None]:
    """Show `callback` each variable that this thread is about to assign."""

    def announced(assign: Callable) -> Callable:
        def call(variable: keras.Variable, value: Any) -> Any:
            if (own := _on_assign.get()) is not None:
                own(variable)
            return assign(variable, value)

        return call

    base = next(kind for kind in keras.Variable.__mro__ if "assign" in vars(kind))
    with contextlib.ExitStack() as stack, wrapped([Wrapping(base, "assign", announced)]):
        stack.callback(_on_assign.reset, _on_assign.set(callback))
        yield
