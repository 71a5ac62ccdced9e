"""Noting which branches are traced, and forcing those that no input takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from keras import ops

from kerasutils._trace.checks import check
from kerasutils._trace.listening import Listener, Site
from kerasutils.backends import owner_of


class BranchId(NamedTuple):
    """One branch of one conditional or route, or the body of one loop."""

    site: Site
    label: str

    def __str__(self) -> str:
        layers, line, again = self.site.layers, self.site.line, self.site.occurrence
        owner = f" of the layer `{layers[-1].name}`" if layers else ""
        return (
            f"{self.label}{owner} ({line}{f', call {again + 1} from that line' if again else ''})"
        )


class Coverage(Listener):
    """Notes the branches of a trace. Those in `barred` are made to fail with their message."""

    def __init__(self, barred: Mapping[BranchId, str] | None = None) -> None:
        self._barred = barred or {}
        self.traced: dict[BranchId, None] = {}  # A set, in order.
        self.has_control_flow = False

    def began(self, site: Site) -> None:
        self.has_control_flow = True

    def entered(self, site: Site, label: str, is_traced: bool) -> None:
        # No input can take a layer that decides by its own state down another branch.
        if is_traced and not (site.layers and getattr(site.layers[-1], "_decides_by_state", False)):
            self.traced[BranchId(site, label)] = None
            if message := self._barred.get(BranchId(site, label)):
                check([], True, message)


class Forcing(Listener):
    """Steers an eager run down its one branch, or a trace down the one at a run-time `position`."""

    def __init__(self, branches: Sequence[BranchId], position: Any = None) -> None:
        self._branches, self._position = branches, position

    def steer(self, site: Site, selector: Any, labels: Sequence[str]) -> Any:
        is_traced = self._position is not None
        for position, branch in enumerate(self._branches):
            if (label := _parts_around(branch).get(site)) is None:
                continue
            # In a chain of predicates, the part may belong to a later one.
            choice = labels.index(label) if label in labels else 0
            if not owner_of(selector).is_tensor(selector):
                # A trace has only the parts that can still run, so there it needs no change.
                selector = selector if is_traced else type(selector)(choice)
            elif is_traced:
                forced = ops.full_like(selector, choice)
                selector = ops.where(ops.equal(self._position, position), forced, selector)
            else:
                selector = ops.full_like(selector, choice)
        return selector


def _parts_around(branch: BranchId) -> dict[Site, str]:
    """Give the part that each construct must run for `branch` to be taken."""
    site, label = branch
    outer = _parts_around(BranchId(*site.within)) if site.within else {}
    return outer | ({site: label} if label else {})


def untaken(traced: Collection[BranchId], taken: Collection[BranchId]) -> list[BranchId]:
    # Eagerly, the steps of a loop over a list have labels of their own. In a trace it has one body.
    run_in_python = {
        branch.site for branch in taken if branch.site.kind == "loop" and branch not in traced
    }
    run_in_python -= {branch.site for branch in taken if branch in traced}
    return [branch for branch in traced if branch not in taken and branch.site not in run_in_python]
