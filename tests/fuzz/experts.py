"""The form of products.py in which rows come in groups, as in a mixture of experts."""

import importlib.util

import torch

HAS_EXPERTS = importlib.util.find_spec("transformers") is not None


def grouped_mm(x, matrices, ends):
    """PyTorch's own op where it can be traced, and otherwise the one that transformers calls in its place."""
    if x.dtype == torch.bfloat16 and all(size % 8 == 0 for size in matrices.shape[1:]):
        # It leaves the rows after the last group unset, in the result and in the gradient.
        has_group = torch.arange(len(x))[:, None] < ends[-1]
        is_transposed = matrices.stride(1) == 1
        matrices = matrices.mT.contiguous().mT if is_transposed else matrices.contiguous()
        return torch.where(has_group, torch._grouped_mm(torch.where(has_group, x, 0).contiguous(), matrices, ends), 0)
    return torch.ops.transformers.grouped_mm_fallback(x, matrices, ends)


class ExpertForms:
    def experts(self):
        import transformers.integrations.moe  # noqa: F401  (it defines the op)

        self.sizes = {"M": self.pick(2, 5, 17, 48, 65, 130, 257, 600), "E": self.pick(1, 2, 3, 5, 8, 19)}
        chosen, depth = self.pick(1, 2, 3), self.pick(8, 20, 33, 64, 80, 256, 1100)
        # Some experts get no rows, and with `spare`, some rows no expert.
        spare, step = self.pick(0, 0, 1, 4), self.pick(1, 1, 2)
        choices = self.new("choice", ["M", chosen], torch.int64, (0, self.sizes["E"] + spare), dense=True)
        self.add(
            f"expert, order = ({choices} // {step} * {step}).flatten().sort(stable=True)",
            f"ends = (expert[:, None] <= torch.arange({self.sizes['E']})).sum(0).int()",
        )
        x = self.new("x", ["M", depth])
        repeated = f"{x}.repeat_interleave({chosen}, 0)"
        self.add(f"y = {self.pick(f'{x}[order // {chosen}]', f'({x} * 0.5)[order // {chosen}]', repeated)}")
        for _ in range(self.pick(1, 2)):
            width = self.pick(2, 16, 17, 50, 64, 128, 190)
            self.add(f"y = grouped_mm(y, {self.matrices(depth, width)}, ends)")
            depth = self.between_experts(width)
        self.combine(chosen)

    def matrices(self, depth, width):
        kind, scale = self.random.randrange(5), depth**-0.5
        if kind == 0:
            whole = self.new("w", ["E", width, depth], torch.int8, (-128, 128))
            return f"({whole}.to(dtype) * {self.new('scale', ['E', width, 1], scale=scale / 64)}).mT"
        if kind == 1:
            return f"{self.new('w', ['E', width, depth], torch.float16, scale=scale)}.to(dtype).mT"
        return self.new("w", ["E", depth, width], scale=scale)

    def between_experts(self, width):
        """Returns the new width."""
        if width % 2 == 0 and width > 2 and self.chance(0.4):
            self.add(
                self.pick("gate, up = y.chunk(2, -1)", "gate, up = y[:, ::2], y[:, 1::2]"), "y = F.silu(gate) * up"
            )
            return width // 2
        if self.chance(0.4):
            self.add(f"y = y + {self.new('bias', ['E', width])}[expert.clamp(max={self.sizes['E'] - 1})]")
        self.add(f"y = {self.pick('y', 'y.tanh()', 'F.gelu(y)')}")
        return width

    def combine(self, chosen):
        share, tokens = self.new("share", ["M", chosen]), f"y.new_zeros(len(y) // {chosen}, y.shape[1])"
        unsorted = f"torch.empty_like(y).index_copy(0, order, y).unflatten(0, (-1, {chosen}))"
        added = f"{tokens}.to(wide).index_add(0, order // {chosen}, (y * {share}.flatten()[order, None]).to(wide))"
        reordered = f"y.unflatten(0, (-1, {chosen})).transpose(0, 1).contiguous() * 2"
        self.add(f"y = {self.pick(*[f'({unsorted} * {share}[..., None]).sum(1)'] * 2, added, reordered, 'y')}")
