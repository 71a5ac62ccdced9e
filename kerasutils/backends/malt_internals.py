"""Every use of diastatic-malt's undocumented parts, which its own converter is made of.

That converter also rewrites every call, and runs its result from a temporary file.
tests/backends/test_private_apis.py fails if one of the parts moves.
"""

import ast
from typing import Any

from malt.converters import (
    break_statements,
    conditional_expressions,
    continue_statements,
    control_flow,
    functions,
    logical_expressions,
    return_statements,
    variables,
)
from malt.core import converter
from malt.impl.api import PyToPy
from malt.pyct import anno, ast_util, cfg, naming, origin_info, qual_names, transformer
from malt.pyct.static_analysis import activity, liveness, reaching_definitions, reaching_fndefs

_LINE = anno.Basic.ORIGIN


def with_operators(function: ast.FunctionDef) -> ast.FunctionDef:
    """Turn control flow into calls such as `ag__.if_stmt`. Each node keeps its line."""
    names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    info = transformer.EntityInfo(function.name, "", "", (), {})
    options = converter.ProgramContext(converter.STANDARD_OPTIONS)
    context = transformer.Context(info, naming.Namer(dict.fromkeys(names)), options)
    for node in ast.walk(function):
        if hasattr(node, "lineno"):
            place = origin_info.Location("", node.lineno, 0)
            anno.setanno(node, _LINE, origin_info.OriginInfo(place, "", "", None))

    tree = PyToPy().initial_analysis(function, context)
    for step in (functions, break_statements, continue_statements, return_statements):
        tree = step.transform(tree, context)
    tree = _control_flow(tree, context)
    for step in (conditional_expressions, logical_expressions, variables):
        tree = step.transform(tree, context)
    return _with_lines(tree, function.lineno)


def _control_flow(tree: ast.FunctionDef, context: Any) -> ast.FunctionDef:
    # malt misses the reads in these places, and would keep a name that they need inside a branch.
    hidden: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda | ast.GeneratorExp):
            hidden.append(node)
        elif isinstance(node, ast.Try):
            hidden += [*node.handlers, *node.finalbody]
    live = {qual_names.QN(n.id) for x in hidden for n in ast.walk(x) if isinstance(n, ast.Name)}

    class Transformer(control_flow.ControlFlowTransformer):
        def _get_block_vars(self, node: ast.AST, modified: set) -> Any:
            key = anno.Static.LIVE_VARS_OUT
            anno.setanno(node, key, anno.getanno(node, key) | live)
            # Attributes and items are left out, since changing one is refused.
            return super()._get_block_vars(node, {x for x in modified if not x.is_composite()})

    graphs = cfg.build(tree)
    tree = activity.resolve(qual_names.resolve(tree), context, None)
    for analysis in (reaching_definitions, reaching_fndefs, liveness):
        tree = analysis.resolve(tree, context, graphs)
    return Transformer(context).visit(tree)


def _with_lines(tree: ast.FunctionDef, first_line: int) -> ast.FunctionDef:
    # Through text, since malt leaves nodes that `compile` refuses.
    clean: Any = ast.parse(ast.unparse(ast.fix_missing_locations(tree))).body[0]
    lines = {
        new: anno.getanno(old, _LINE).loc.lineno
        for old, new in ast_util.parallel_walk(tree, clean)
        if anno.hasanno(old, _LINE)
    }
    pending = [(clean, first_line)]
    while pending:
        node, line = pending.pop()
        node.lineno = node.end_lineno = lines.get(node, line)
        node.col_offset = node.end_col_offset = -1  # Unknown, so a traceback underlines nothing.
        pending += [(child, node.lineno) for child in ast.iter_child_nodes(node)]
    return clean
