"""Internal: Python's own statements, run as our conditionals, loops and checks.

`rewrite/` turns a function's source into calls. Each branch and loop body becomes a function of its
own, a "block", and each statement or operator that may meet a traced value becomes a call into
`runtime/`. That does what Python would, unless it does meet one. Then `blocks` traces the blocks,
and `values` works out what the names hold once the paths have met again.
"""
