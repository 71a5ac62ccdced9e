"""Internal: Python's own `if`, `while` and `for`, run as our conditionals and loops.

`converting` has diastatic-malt turn each such statement into functions, and a call of one of the
`operators`. Those run it as plain Python, unless its condition is known only at run time.
"""
