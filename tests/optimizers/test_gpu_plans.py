"""What a step's plan looks like for parameters on a GPU, whose counts may be on the host. Nothing is built or run."""

import pytest
import torch
from torch import nn, optim

from refcompiler.ir.plan import Call, Launch
from refcompiler.ir.program import Bind, Boundary
from refcompiler.lower import lower
from refcompiler.optimizers.cohorts import read_work
from refcompiler.optimizers.graph import Operand, update_graph
from refcompiler.options import Options
from refcompiler.pipeline import emit
from refcompiler.schedule import schedule

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("fused", [False, True])
def test_many_parameters_take_few_launches_and_the_host_never_waits(fused):
    pytest.importorskip("triton")
    weights = [nn.Parameter(torch.ones(shape)) for shape in [(300, 256), (256,)] * 10]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    (cohort,) = read_work(optim.AdamW(weights, fused=fused), {}).cohorts
    operands = [Operand.of(x)._replace(device=GPU if fused or x.dim() else x.device) for x in cohort.tensors]

    options = Options()
    program, _ = lower(update_graph([cohort.form], operands, options), "inference", options.target, options)
    plan = schedule(program, options.target, options, Boundary()).plan
    sources, refused = emit(plan, options)
    assert sources[GPU] and not refused and not plan.every(Call | Bind)
    assert len([launch for launch in plan.every(Launch) if launch.device == GPU]) <= (5 if fused else 2)
