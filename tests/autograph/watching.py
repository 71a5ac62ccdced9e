"""Which branches a call traces, and which it takes."""

import contextlib

from kerasutils._probing.coverage import BranchId, Coverage
from kerasutils._trace.listening import listening


class Branches(Coverage):
    def __init__(self):
        super().__init__()
        self.taken = set()

    def entered(self, site, label, is_traced):
        super().entered(site, label, is_traced)
        if not is_traced:
            self.taken.add(BranchId(site, label))


@contextlib.contextmanager
def watching():
    with listening(branches := Branches()):
        yield branches
