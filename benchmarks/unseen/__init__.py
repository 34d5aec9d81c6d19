"""A benchmark that cannot be tuned to: programs from anyone's files, and programs that a seed draws.

Both take one form, that in which researchers exchange such programs. A Python file defines `Model`,
`get_init_inputs()` and `get_inputs()`, and the program is `Model(*get_init_inputs())(*get_inputs())`.
"""
