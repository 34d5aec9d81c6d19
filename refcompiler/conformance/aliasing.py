"""The mutation and aliasing suite: who shares storage with whom, and whether a read sees the write before it."""

import torch
import torch.nn.functional as F

from refcompiler.conformance.records import Program


def programs() -> dict[str, Program]:
    # Rows are longer than a vector register, so that a kernel which overwrites what it has yet to read shows it.
    x, y, row = torch.randn(20, 20), torch.randn(20, 20), torch.randn(20)
    leaf, index = torch.randn(20, 20, requires_grad=True), torch.tensor([4, 0, 7])
    return {
        # What the outputs share.
        "input_returned": Program(lambda x: (x, x + 1), (x,)),
        "views_of_an_input": Program(lambda x: (x.T, x[3:, ::2], x[2].expand(4, 20), x + 1), (x,)),
        "views_of_an_intermediate": Program(lambda x: ((h := x.sin())[1:], h.T, h.diagonal()), (x,)),
        "one_output_twice": Program(lambda x: (h := x.cos(), h), (x,)),
        "equal_outputs_stay_apart": Program(lambda x: (x + 1, x + 1, torch.zeros_like(x), torch.zeros_like(x)), (x,)),
        "identities_still_copy": Program(lambda x: (x * 1, x + 0, x.clone(), torch.cat([x]), x.repeat(1, 1)), (x,)),
        "channels_last": Program(lambda x: x.relu() + 1, (x.view(2, 5, 8, 5).permute(0, 3, 1, 2),)),
        "as_strided_sees_the_storage": Program(lambda x: (x + 1)[2:].as_strided((5, 5), (3, 2), 7) * 2, (x,)),
        # The order of reads and writes.
        "read_then_write": Program(lambda x: (x * 2, x.add_(1)), (x,)),
        "write_then_read": Program(lambda x: x.mul_(2).sum(0), (x,)),
        "reduce_then_write": Program(lambda x: x.sub_(x.mean(0)), (x,)),
        "swap": Program(lambda x, y: (old := x.clone(), x.copy_(y), y.copy_(old))[1:], (x, y)),
        "transpose_onto_itself": Program(lambda x: x.copy_(x.T.clone()), (x,)),
        "shift_onto_itself": Program(lambda x: x[1:].copy_(x[:-1] * 2), (x,)),
        "flip_onto_itself": Program(lambda x: x.add_(x.flip(1)), (x,)),
        "matmul_onto_its_operand": Program(lambda x, y: x.copy_(x @ y), (x, y)),
        "scatter_then_reset": Program(lambda x, row: (x.select_scatter(row, 0, 2), x.zero_()), (x, row)),
        # Writes through views.
        "write_to_a_slice": Program(lambda x: x[2:9, ::3].mul_(3), (x,)),
        "write_to_the_diagonal": Program(lambda x, row: (x.diagonal().copy_(row), x.sum(1)), (x, row)),
        "write_to_chunks": Program(lambda x: [part.add_(n) for n, part in enumerate(x.chunk(3, 1))], (x,)),
        "write_as_another_dtype": Program(lambda x: x.view(torch.int32).bitwise_and_(0x7FFFFFFF), (x,), judged=False),
        "view_sees_a_later_write": Program(lambda x: ((h := x + 1)[0], h.mul_(2))[0] + 1, (x,)),
        "write_to_a_strided_input": Program(lambda part, whole: part.neg_(), (x[1::2, 3:9], x)),
        "metadata_changed_in_place": Program(lambda x: x.t_().unsqueeze_(0) + 1, (x,)),
        "out_argument": Program(lambda x, y: torch.add(x, 2, out=y), (x, y)),
        # Inputs that share storage.
        "one_input_twice": Program(lambda a, b: a.add_(1) * b, (x, x)),
        "overlapping_inputs": Program(lambda a, b: a.mul_(2) + b, (x[1:], x[:-1])),
        "disjoint_inputs": Program(lambda a, b: (a.add_(b), b.mul_(2)), (x[:10], x[10:])),
        "input_and_its_transpose": Program(lambda a, b: (a.add_(1), b.sum(0)), (x, x.T)),
        # State, as models keep it.
        "cache_update": Program(lambda cache, i, new: cache.index_copy_(0, i, new).sum(0), (x, index, y[:3])),
        "repeated_index": Program(lambda x, i, v: x.index_put_((i % 2,), v, accumulate=True), (x, index, y[:3])),
        "masked_write": Program(lambda x, y: x.masked_fill_(y > 0, 0.5), (x, y)),
        "optimizer_step": Program(lambda p, m, g: p.sub_(m.mul_(0.9).add_(g), alpha=0.1), (x, y, torch.randn(20, 20))),
        "running_statistics": Program(
            lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True), (leaf, row, row.abs()), grad=True
        ),
        "gradient_through_a_write": Program(lambda x: ((h := x * 2)[3:].mul_(x[0]), h.sin())[1], (leaf,), grad=True),
        "gradient_through_output_views": Program(lambda x: ((h := x.exp())[:5], h.T, x[2]), (leaf,), grad=True),
    }
