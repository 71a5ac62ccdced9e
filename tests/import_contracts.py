"""An import-linter contract, since its own wildcards cannot match a leading underscore."""

from importlinter import Contract, ContractCheck, output


class PrivateModules(Contract):
    """A module named `_x` is imported only from inside the package that holds it."""

    def check(self, graph, verbose):
        breaches = []
        for module in sorted(graph.modules):
            package, _, name = module.rpartition(".")
            if package and name.startswith("_"):
                members = {module, *graph.find_descendants(module)}
                breaches += [
                    f"{importer} -> {member}"
                    for member in members
                    for importer in graph.find_modules_that_directly_import(member)
                    if not f"{importer}.".startswith(f"{package}.")
                ]
        return ContractCheck(kept=not breaches, metadata={"breaches": breaches})

    def render_broken_contract(self, check):
        for breach in check.metadata["breaches"]:
            output.print_error(breach)
