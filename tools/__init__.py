"""Commands for developers. Run each from the top of the repository, as `python -m tools.NAME`."""
