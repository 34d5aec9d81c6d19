"""Questions that tests ask of the tile IR in a report."""

from refcompiler.ir.tile import nodes as tl


def functions(report, graph=0):
    """Each kernel, after the last pass."""
    return [[*steps.values()][-1] for steps in report.stage("tiles", graph).value.values()]


def chains(report, graph=0):
    return [each for each in functions(report, graph) if each.kernel.dots and not each.kernel.is_product]


def passes(report, graph=0):
    """Those that changed some kernel."""
    return {name for steps in report.stage("tiles", graph).value.values() for name in steps}


def configs(report, graph=0):
    return [kernel.config for kernel in report.graphs[graph].emitted.values()]


def every(kind, *functions):
    return [s for function in functions for s in tl.walk(function.body) if isinstance(s, kind)]


def loops_with_products(function):
    """The loops along a wide axis. Each computes the scores anew."""
    loops = (loop for loop in every(tl.Loop, function) if not loop.parallel and not loop.axis.is_single)
    return [x for x in loops if any(isinstance(s, tl.Dot) and s.columns == x.axis for s in x.body)]
