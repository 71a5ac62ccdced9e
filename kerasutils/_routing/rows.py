"""A branch that is given some rows of a batch, and the rules that it must keep."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import keras
from keras import ops

from kerasutils._compat.keras_internals import call_context_restored, get_mask, set_mask
from kerasutils._control.cond import Branch, run_time_cond
from kerasutils._control.state import may_be_equal, read_tensor
from kerasutils._core.arguments import path_text, summarize
from kerasutils._core.heap import reachable_tensors
from kerasutils._core.masks import all_true, with_trailing_axes
from kerasutils._core.structures import Layout, by_path
from kerasutils._trace import recording
from kerasutils._trace.checks import Failure
from kerasutils._trace.effect import Mask, Region, abstract_evaluation
from kerasutils._trace.listening import Visit
from kerasutils.backends import backend, owner_of
from kerasutils.backends.portable.loops import Flat, Step, floats
from kerasutils.backends.types import Description, Effect, Outcome, Size, Tensor


class Key(NamedTuple):
    """Names one tensor of a nested structure, or its mask."""

    path: tuple
    is_mask: bool = False


Rows = dict[Key, Tensor]  # Tensors with one row each for the same examples or tokens.


# Most routes take and give one tensor with no mask, for which an eager call walks no structure.
_ONE_TENSOR, _ITSELF = Layout(0), Key(())


def unpack(structure: Any, name: str) -> tuple[Layout, Rows]:
    if backend.ops.plain_shape(structure) is not None:
        return _ONE_TENSOR, {_ITSELF: structure}
    leaves = by_path(structure)
    rows = {Key(path): read_tensor(x, name + path_text(path)) for path, x in leaves.items()}
    for path, x in leaves.items():
        if (mask := get_mask(x)) is not None:
            rows[Key(path, is_mask=True)] = ops.cast(mask, "bool")
    return Layout(structure), rows


def pack(layout: Layout, rows: Rows) -> Any:
    if layout is _ONE_TENSOR and len(rows) == 1 and get_mask(rows[_ITSELF]) is None:
        return rows[_ITSELF]
    for path in layout.paths:
        set_mask(rows[Key(path)], rows.get(Key(path, is_mask=True)))
    return layout.pack([rows[Key(path)] for path in layout.paths])


def count_of(rows: Rows) -> Size:
    return backend.ops.shape(next(iter(rows.values())))[0]


def zero_rows(rows: Rows, count: Size) -> Rows:
    kernels = backend.ops
    return {key: kernels.zeros([count, *kernels.shape(x)[1:]], x) for key, x in rows.items()}


def with_masks(rows: Rows, spec: dict[Key, Any]) -> Rows:
    """Add a mask that hides nothing wherever only other branches give one."""

    def mask(key: Key) -> Tensor:
        return all_true(backend.ops.shape(rows[Key(key.path)])[: len(spec[key].shape) + 1])

    return {key: rows[key] if key in rows else mask(key) for key in spec}


def taken(rows: Rows, positions: Tensor) -> Rows:
    return {key: backend.ops.take(x, positions) for key, x in rows.items()}


def unless_idle(count: Tensor, work: Any, idle: Rows) -> Rows:
    def flat(rows: Rows) -> list[Tensor]:
        return [rows[key] for key in idle]

    true = Branch("the branch", lambda: flat(work()))
    false = Branch("no rows", lambda: flat(idle))
    return dict(zip(idle, run_time_cond(count > 0, true, false, None), strict=True))


def selected(is_chosen: Tensor, chosen: Rows, others: Rows) -> Rows:
    return {
        key: backend.ops.select(with_trailing_axes(is_chosen, len(x.shape)), x, others[key])
        for key, x in chosen.items()
    }


class RowBranch:
    """A user's function, from rows to rows. Each run notes the spec of its result."""

    def __init__(
        self, label: str, function: Callable[[Any], Any] | None, inputs: Layout, visit: Visit
    ) -> None:
        self.label, self.function, self._inputs, self._visit = label, function, inputs, visit
        self.layout = inputs
        self.spec: dict[Key, Description] = {}  # Of one row.
        self.effects: list[Effect] = []  # Those that its last abstract evaluation had.
        self._read: list[keras.Variable] = []

    def __call__(self, rows: Rows) -> Rows:
        """Trace the branch on `rows`, which may be stand-ins."""
        return (
            self.noted(rows) if self.function is None else self._applied(self._record(rows), rows)
        )

    def run(self, rows: Rows, count: int) -> Rows:
        """Call the branch on the rows that chose it, in a region that the caller has opened."""
        if self.function is None:
            return rows
        with call_context_restored(), self._visit.part(self.label):
            result = self.function(pack(self._inputs, rows))
        self.layout, results = unpack(result, "the result")
        return self._checked(results, count)

    def _record(self, rows: Rows) -> Outcome:
        function: Any = self.function
        region, inputs = Region(routed_as=self.label), pack(self._inputs, rows)

        def run() -> Any:
            with self._visit.part(self.label, is_traced=True):
                result = function(inputs)
            self.layout = Layout(result)
            return result

        outcome = recording.record(run, region=region)
        self._read = list(region.read.values())
        return outcome

    def _applied(self, outcome: Outcome, rows: Rows) -> Rows:
        _, results = unpack(recording.apply(outcome), "the result")
        return self.noted(self._checked(results, count_of(rows)))

    def noted(self, results: Rows) -> Rows:
        self.spec = {key: _one_row(x) for key, x in results.items()}
        return results

    def idle(self, rows: Rows) -> Rows:
        """Give the results for no rows. The branch runs only to be built and to show its spec."""
        with abstract_evaluation():
            try:
                outcome = self._record(rows := zero_rows(rows, 0))
            except Exception:  # Some ops take no empty batch, such as a reshape with -1.
                outcome = self._record(rows := zero_rows(rows, 1))
        masks = {effect: x for effect, x in outcome.effects.items() if isinstance(effect, Mask)}
        # New zeros, since even an empty gradient turns NaN on its way back through the branch.
        return zero_rows(self._applied(outcome._replace(effects=masks), rows), 0)

    def sources(self) -> tuple[list[keras.Variable], list[Tensor]]:
        """Give the trainable weights that it has read, and the floats that it closes over."""
        weights = [v for v in self._read if v.trainable and "float" in v.dtype]
        function: Any = self.function
        return weights, floats(x for x in reachable_tensors(function) if ops.is_tensor(x))

    def abstract_eval(self, rows: Rows, tracer: Callable[[Step, Flat], Any]) -> Any:
        """Have `tracer` trace the branch, only to note its spec and its effects."""

        def traced(values: Flat) -> Flat:
            def run() -> Flat:
                return list(self(dict(zip(rows, values, strict=True))).values())

            outcome = recording.record(run, carried={})
            self.effects = [effect for effect in outcome.effects if not isinstance(effect, Mask)]
            # The proof that rows are independent reads only what leads to the result.
            failures = [x for effect, x in outcome.effects.items() if isinstance(effect, Failure)]
            results = outcome.result
            return (
                backend.control.together(results + failures)[: len(results)]
                if failures
                else results
            )

        with abstract_evaluation():
            found = tracer(traced, list(rows.values()))
        recording.initialize_variables()
        return found

    def needs_all_its_rows(self, rows: Rows) -> bool:
        """Prove that the branch treats its rows independently. Give whether chunks would not do."""
        from kerasutils._routing.independence import proof  # Keeps the import light.

        reader = backend.part(proof.Reader)

        def trace(count: int) -> Any:
            return self.abstract_eval(
                rows, lambda step, like: reader.trace(proof.with_varying_seeds(step), like, count)
            )

        try:
            return proof.prove(trace, functools.partial(reader.most_rows, count_of(rows)))
        except proof.NotIndependent as fault:
            raise ValueError(
                f"{self.label} {fault}. Compiled, a routed branch gets its rows in chunks of a "
                "fixed size, so it must treat them independently, and use their number only as a "
                "size. Move that step before or after the routing, with a mask that picks the rows."
            ) from fault.__cause__

    def _checked(self, results: Rows, count: Size) -> Rows:
        if not results:
            raise ValueError(f"{self.label} returns no tensor. It must return a row for each row.")
        for key, y in results.items():
            if getattr(y.shape, "rank", 0) is None:
                raise ValueError(
                    f"TensorFlow has lost the rank of output{path_text(key.path)} of {self.label}. "
                    "Give it back at the end of the branch, with `keras.ops.reshape`."
                )
            size = y.shape[0] if len(y.shape) else -1
            if type(size) is int and (size != count if type(count) is int else size < 2):
                raise ValueError(
                    f"{self.label} must return one row for each row that it is given, but "
                    f"output{path_text(key.path)} is {summarize(y)}. Keep axis 0 as it is."
                )
        return results


def _one_row(x: Tensor) -> Description:
    description: Any = owner_of(x).describe(x)
    return Description(description.shape[1:], description.dtype)


def common_spec(branches: Iterable[RowBranch]) -> dict[Key, Description]:
    """Give the spec of a row of the result, with every mask that some branch gives, or raise."""
    first, *others = branches
    spec = dict(first.spec)
    for other in others:
        for key in first.spec | other.spec:
            if key.is_mask and key in other.spec:
                spec.setdefault(key, other.spec[key])
            a, b = spec.get(key), other.spec.get(key)
            if key.is_mask and b is None:
                continue
            if a is None or b is None or a.dtype != b.dtype or not may_be_equal(a.shape, b.shape):
                what = f"{'the mask of ' * key.is_mask}output{path_text(key.path)}"
                raise ValueError(
                    f"The branches differ: one row of {what} is {a or 'missing'} from "
                    f"{first.label} and {b or 'missing'} from {other.label}. Routed branches must "
                    "agree in structure, shapes and dtypes. Pad, project or cast one of them."
                )
    return spec
