"""Layout."""

from refcompiler.backends.device import Targets
from refcompiler.ir import program as pg


def choose_layouts(program: pg.Program, targets: Targets) -> pg.Program:
    return program
