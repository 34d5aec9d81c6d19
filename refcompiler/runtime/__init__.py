"""Run: a plan is printed as a Python function, which is linked to its built kernels and called."""
