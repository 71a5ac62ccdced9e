"""Internal: Python's own statements, run as our conditionals, loops and checks.

`syntax/` rewrites a function. Each branch and loop body becomes a function of its own, a "block",
and each statement or operator that may meet a traced value becomes a call of one of `operators`.
Those do what Python would, unless they do meet one. Then `blocks` traces the blocks, and `merging`
works out what the names hold once the paths have met again.
"""
