"""Control flow in an exported program.

`torch.cond` refuses Keras layers, and wants every tensor that a branch reads as an argument. So a
conditional is first recorded as two branches and a select, which is already right, with each op
marked by the region that it lies in. `outline` then moves each region into a graph of its own.
A loop is recorded in the same way, as one step.
"""

import collections
import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch
from torch import Tensor, fx
from torch.fx.traceback import annotate
from torch.overrides import TorchFunctionMode

from kerasutils.backends.torch import internals
from kerasutils.backends.trace import Slot
from kerasutils.backends.types import Conditional, Outcome

_KEY = "kerasutils"
_numbers = itertools.count()
# The regions around the op being recorded, outermost first, each as (number, role).
_path = Slot[tuple[tuple[int, str], ...]](())


class Boundary(TorchFunctionMode):
    """Inside this context, ops see `enter(x)` in place of each tensor `x` from outside.

    When torch records or vectorizes a conditional, both branches run, and neither may affect the
    other.
    """

    def __init__(self, enter: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._enter = enter
        # Pairs of a tensor and its stand-in. The tensor is kept, so that its id stays its own.
        self._pairs: dict[int, tuple[Tensor, Tensor]] = {}
        self._originals: dict[int, Tensor] = {}

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*self._inside(args), **self._inside(kwargs or {}))
        for x in result if isinstance(result, list | tuple) else [result]:
            if isinstance(x, Tensor):
                self._pairs.setdefault(id(x), (x, x))
        # An op that returns its input must still do so, since Keras keeps a mask on that object.
        return self._originals.get(id(result), result)

    def written(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Give the tensors whose stand-ins were changed in place, with those stand-ins, by id."""
        pairs = self._pairs.items()
        return {
            key: (x, own) for key, (x, own) in pairs if own is not x and internals.write_count(own)
        }

    def _inside(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self._inside, x))
        if type(x) is dict:
            return {key: self._inside(value) for key, value in x.items()}
        x = x.value if isinstance(x, keras.Variable) else x
        if not isinstance(x, Tensor):
            return x
        if id(x) not in self._pairs:
            own = self._enter(x)
            self._pairs[id(x)], self._originals[id(own)] = (x, own), x
        return self._pairs[id(x)][1]


@contextlib.contextmanager
def _region(number: int, role: str) -> Iterator[None]:
    with _path.holding((*_path.get(), (number, role))), annotate({_KEY: _path.get()}):
        yield


def _fresh(x: Tensor) -> Tensor:
    """An output of a branch may share no memory with an input, and has one layout."""
    return x.clone(memory_format=torch.contiguous_format)


def _on_copies() -> Boundary:
    return Boundary(lambda x: x.clone() if internals.is_fake(x) else x)


def record_unused(function: Callable[[list[Tensor]], Any], arguments: list[Tensor]) -> Any:
    """Run `function`, whose ops `outline` then removes."""
    with _region(next(_numbers), "unused"), _on_copies():
        return function([x.clone() for x in arguments])


def record_loop(step: Callable[[list[Tensor]], list[Tensor]], carry: list[Tensor]) -> list[Tensor]:
    """Record one step, which is right only once `outline` has made a loop of it."""
    number, boundary = next(_numbers), _on_copies()
    first, unknown = list(map(_fresh, carry)), carry[0].new_ones((), dtype=torch.bool)
    with _region(number, "enter"):
        # Through `where`, so that torch does not take the first step's numbers for constants.
        entered = [torch.where(unknown, x, x) for x in first]
    with _region(number, "body"):
        with boundary:
            results = step([x.clone() for x in entered])
        results = list(map(_fresh, results))
    if any(all(x is not own for own in entered) for x, _ in boundary.written().values()):
        raise ValueError(
            "The body of a loop changes a tensor from outside in place, as `x += 1` does on torch. "
            "Make that tensor a part of the loop's state."
        )
    with _region(number, "exit"):
        return [x.clone() for x in results]


def record_cond(conditional: Conditional, select: Callable[..., Tensor]) -> Outcome:
    number = next(_numbers)

    def run(role: str, function: Callable[[], Outcome]) -> tuple[Outcome, dict]:
        # The branch works on copies, so that `x += 1` there does not reach the other branch.
        boundary = _on_copies()
        with _region(number, role), boundary:
            outcome = function()
        return outcome, boundary.written()

    true, true_writes = run("true", conditional.true_fn)
    false, false_writes = run("false", conditional.false_fn)
    conditional.check(true.result, false.result)
    effects, written = list(true.effects | false.effects), true_writes | false_writes

    def outputs(role: str, outcome: Outcome, other: Outcome, writes: dict) -> list[Tensor]:
        with _region(number, role):
            flat = [x for x in keras.tree.flatten(outcome.result) if x is not None]
            flat += [*outcome.carried(effects, other), *(x for x, _ in written.values())]
            return [_fresh(writes.get(id(x), (x, x))[1]) for x in flat]

    pairs = outputs("true", true, false, true_writes), outputs("false", false, true, false_writes)
    with _region(number, "select"):
        chosen = iter([select(conditional.pred, a, b) for a, b in zip(*pairs, strict=True)])
    result = keras.tree.map_structure(lambda x: None if x is None else next(chosen), true.result)
    outcome = Outcome(result, {effect: next(chosen) for effect in effects})
    for x, _ in written.values():  # As under a plain `if`, the taken branch's write lasts.
        x.copy_(next(chosen))
    return outcome


def outline(module: fx.GraphModule) -> None:
    """Turn each recorded conditional and loop of `module` into an op of its own, in place."""
    numbers = {number for node in module.graph.nodes for number, _ in _path_of(node)}
    for node in list(module.graph.nodes) if numbers else ():
        # torch adds these checks itself, and marks each with the region of some other op.
        if node.target is internals.metadata_check:
            module.graph.erase_node(node)
    for number in sorted(numbers, reverse=True):  # Inner ones have higher numbers.
        regions: dict[str, list[fx.Node]] = collections.defaultdict(list)
        for node in module.graph.nodes:
            if (path := _path_of(node)) and path[-1][0] == number:
                regions[path[-1][1]].append(node)
                _set_path(node, path[:-1])
        if regions["select"]:
            _outline_cond(module, number, regions)
        elif regions["exit"]:
            _outline_loop(module, number, regions)
        for node in reversed(regions["unused"]):
            if not node.users:
                module.graph.erase_node(node)
    module.delete_all_unused_submodules()
    module.recompile()


def _path_of(node: fx.Node) -> tuple:
    is_op = node.op in ("call_function", "get_attr")
    return node.meta.get("custom", {}).get(_KEY, ()) if is_op else ()


def _set_path(node: fx.Node, path: tuple) -> None:
    others = {key: value for key, value in node.meta.get("custom", {}).items() if key != _KEY}
    node.meta["custom"] = others | ({_KEY: path} if path else {})


def _outline_cond(module: fx.GraphModule, number: int, regions: dict[str, list[fx.Node]]) -> None:
    selects = [node for node in regions["select"] if node.target is torch.ops.aten.where.self]
    sides = [_own_nodes(regions[role], selects) for role in ("true", "false")]
    operands = _read_from_outside([*sides[0], *sides[1]])
    graph, first = module.graph, selects[0]
    with graph.inserting_before(first):
        branches = [
            _subgraph(
                module, f"branch_{number}_{i}", nodes, operands, tuple(n.args[i] for n in selects)
            )
            for i, nodes in enumerate(sides, start=1)
        ]
        cond = graph.call_function(
            torch.ops.higher_order.cond, (first.args[0], *branches, _apart(operands))
        )
    _replace(selects, cond, branches, [*sides[0], *sides[1]])


def _outline_loop(module: fx.GraphModule, number: int, regions: dict[str, list[fx.Node]]) -> None:
    entered, exits = regions["enter"], regions["exit"]
    body = _own_nodes(regions["body"], exits, entered)
    shared = [node for node in _read_from_outside(body) if node not in entered]
    graph, inputs = module.graph, [*entered, *shared]
    with graph.inserting_before(exits[0]):
        go = graph.call_function(torch.ops.aten.clone.default, (entered[0],))
        go.meta = dict(entered[0].meta)
        parts = [
            _subgraph(module, f"loop_{number}_test", [go], inputs, go),
            _subgraph(module, f"loop_{number}_body", body, inputs, tuple(n.args[0] for n in exits)),
        ]
        first = tuple(node.args[1] for node in entered)
        loop = graph.call_function(
            torch.ops.higher_order.while_loop, (*parts, first, _apart(shared))
        )
    _replace(exits, loop, parts, [*entered, *body, go])


def _own_nodes(
    nodes: list[fx.Node], exits: list[fx.Node], entered: Sequence[fx.Node] = ()
) -> list[fx.Node]:
    """Drop needless copies, and leave outside whatever other code reads, or sizes that it may.

    An op that returns its input, such as a needless cast of a weight, is what later code reads.
    """
    inside = {*nodes, *exits}
    for node in reversed(nodes):
        if not inside.issuperset(node.users):
            inside.remove(node)
    nodes = [node for node in nodes if node in inside]
    writes = any(internals.writes_in_place(node.target) for node in nodes)
    own: dict[fx.Node, None] = {}
    for node in nodes:
        is_from_outside = not any(
            source in own or source in entered for source in node.all_input_nodes
        )
        is_copy = node.target is torch.ops.aten.clone.default and not node.kwargs
        if is_from_outside and is_copy and not writes:
            node.replace_all_uses_with(node.args[0])
            node.graph.erase_node(node)
        elif not (is_from_outside and isinstance(node.meta.get("val"), torch.SymInt)):
            own[node] = None
    return list(own)


def _with_floats(nodes: list[fx.Node]) -> list[fx.Node]:
    """Add the floats that `nodes` get from sizes. torch passes none into a branch."""
    found: dict[fx.Node, None] = {}
    for node in nodes:
        floats = [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), torch.SymFloat)]
        found |= dict.fromkeys([*_with_floats(floats), node])
    return list(found)


def _read_from_outside(nodes: list[fx.Node]) -> list[fx.Node]:
    inside = set(nodes := _with_floats(nodes))
    return list(dict.fromkeys(x for n in nodes for x in n.all_input_nodes if x not in inside))


def _apart(operands: list[fx.Node]) -> tuple[fx.Node, ...]:
    """Copy each operand that shares memory with an earlier one, which torch would refuse."""
    storages, results = list[Any](), list[fx.Node]()
    for node in operands:
        if isinstance(value := node.meta["val"], Tensor):
            if any(value.untyped_storage() is other for other in storages):
                with value.fake_mode:
                    meta = node.meta | {"val": value.clone()}
                node = node.graph.call_function(torch.ops.aten.clone.default, (node,))
                node.meta = meta
            storages.append(value.untyped_storage())
        results.append(node)
    return tuple(results)


def _subgraph(
    module: fx.GraphModule, name: str, nodes: list[fx.Node], inputs: list[fx.Node], outputs: Any
) -> fx.Node:
    """Copy `nodes` into a new submodule, and give the node that refers to it."""
    graph, copies = fx.Graph(), {}
    for x in inputs:
        copies[x] = graph.placeholder(x.name)
        copies[x].meta["val"] = x.meta["val"]
    for node in _with_floats(nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        _set_path(copies[node], ())
    graph.output(fx.map_arg(outputs, copies.__getitem__))
    module.add_submodule(name, fx.GraphModule(module, graph))
    return module.graph.get_attr(name)


def _replace(results: list[fx.Node], op: fx.Node, parts: list[fx.Node], old: list[fx.Node]) -> None:
    """Make `results` read the outputs of `op`. They keep their names, which the program lists."""
    op.meta = {**results[0].meta, "val": tuple(node.meta["val"] for node in results)}
    for part in parts:
        _set_path(part, _path_of(op))
    for position, node in enumerate(results):
        node.target, node.args, node.kwargs = operator.getitem, (op, position), {}
    for node in reversed(old):
        op.graph.erase_node(node)
