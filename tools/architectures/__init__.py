"""Compares other people's models, compiled, with eager: `python -m tools.architectures`.

`catalogue` lists the cases, from the four `from_*` modules. `check` judges one case, `runner` gives each a process and
keeps the journal, and `report` makes the tables. `libraries` installs and imports timm and diffusers.
"""
