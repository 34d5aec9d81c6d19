"""The forms of products.py in which a wide matrix is reduced again: losses, searches and sums over pairs."""

import torch

LONG = [66, 70, 97, 128, 130, 200, 257]
_WHOLE = (-4, 5)  # products of such numbers are exact, so ties are real ones, and must fall as in eager


class WideForms:
    """They are compiled with `counted_as_wide`."""

    def wide(self):
        self.sizes = {"M": self.size(*LONG), "N": self.size(*LONG), "B": self.pick(1, 2, 3)}
        self.is_wide, self.chains = True, self.chance(0.6)
        self.pick(self.loss, self.loss, self.contrast, self.search, self.search, self.pairs, self.pairs)()

    # Losses

    def logits(self, name, lead):
        depth = self.pick(5, 8, 16)
        h, w = self.new("h", [*lead, depth]), self.new("w", ["N", depth], scale=depth**-0.5)
        forms = f"F.linear({h}, {w})", f"{h} @ {w}.T", f"torch.einsum('...d,wd->...w', {h}, {w})"
        self.add(
            f"{name} = " + (f"F.linear({h}, {w}, {self.new('bias', ['N'])})" if self.chance(0.3) else self.pick(*forms))
        )
        self.add(f"{name} = {self.pick(name, name, f'(({name} / 3).tanh() * 3)', f'({name} / 0.7)')}.to(wide)")
        return w

    def loss(self):
        self.trains, lead = self.chance(0.75), self.pick(["M"], ["B", "M"], ["B", "M"])
        weights = self.logits("s", lead)
        self.add(f"t = {self.new('label', lead, torch.int64, (0, self.sizes['N']))}")
        kind = self.random.randrange(6)
        if kind == 0:
            self.logits("r", lead)
            return self.add(
                "y = F.kl_div(s.log_softmax(-1), r.log_softmax(-1), log_target=True, reduction='batchmean')"
            )
        self.add(
            *[self.pick("s, t = s[..., :-1, :], t[..., 1:]", "s, t = s[..., 1:, :], t[..., :-1]")] * self.chance(0.4)
        )
        if kind == 1:
            self.add("y = s.log_softmax(-1).gather(-1, t[..., None])[..., 0]")
            return self.add(
                f"y = {self.pick('y', '(y + 4).exp().clamp(0.5, 2).mean()', 'F.logsigmoid(y.mean(-1) + 4).sum()')}"
            )
        words = [self.pick("", "", "", "reduction='sum'", "reduction='none'"), self.pick("", "ignore_index=3")]
        words += [self.pick("", "", "label_smoothing=0.1")]
        words += [f"weight={self.new('classes', ['N'], torch.int64, (1, 4))}.to(wide)"] if self.chance(0.25) else []
        self.add(f"y = F.cross_entropy(s.flatten(0, -2), t.flatten(), {', '.join(filter(None, words))})")
        terms = (
            "s.logsumexp(-1).square().mean()",
            f"{weights}[t].to(wide).mean()",
            "(s.argmax(-1) == t).to(wide).mean() * 0",
        )
        self.add(*[f"y = y + {self.pick(*terms)}"] * self.chance(0.4))
        self.outputs += [self.pick("s.amax(-1)", "s.mean(-2)", "s")] * self.chance(0.2)
        return None

    def contrast(self):
        self.add(f"s = {self.new('x', ['M', 8])} @ {self.new('z', ['M', 8], scale=0.3)}.T")
        self.add("s, t = s.to(wide), torch.arange(len(s))")
        both = "F.cross_entropy(s, t) + F.cross_entropy(s.T, t)"
        forms = (
            "(s.logsumexp(0) + s.logsumexp(1) - 2 * s.diagonal()).mean()",
            "s.softmax(0).sum(1) + s.softmax(1).amax(0)",
        )
        self.add(f"y = {self.pick(both, both, *forms)}")

    # Searches

    def search(self):
        lead, depth = self.pick([], [], ["B"]), self.pick(2, 3, 5, 8, 20)
        is_top = self.chance(0.25)
        self.sizes["N"] = self.pick(self.sizes["N"], 2100, 2560) if is_top else self.sizes["N"]
        span = self.pick(_WHOLE, (-200, 200)) if self.dtype == torch.float32 else (-1, 2)
        x, z = (self.new(name, [*lead, length, depth], span=span) for name, length in ("xM", "zN"))
        gaps = f"({x}[..., None, :] - {z}[..., None, :, :])"
        forms = [f"{x} @ {z}.mT", f"({z} @ {x}.mT).mT", f"{gaps}.square().sum(-1)", f"{gaps}.abs().sum(-1)"]
        forms += [f"torch.cdist({x}, {z})", f"torch.cdist({x}, {z}, p=1)"] * (self.dtype == torch.float32)
        self.add(f"s = {self.pick(*forms)}")
        self.outputs = [self.searched(is_top) for _ in range(self.pick(1, 1, 2))]

    def searched(self, is_top):
        dim = self.pick(-1, -1, -2)
        if is_top:
            found = f"s.topk({self.pick(1, 5, 12, 20)}, -1, {self.chance(0.5)})"
            return f"torch.cat([x.to(wide) for x in {found}])"
        values = (
            f"s.amax({dim})",
            f"s.amin({dim})",
            f"s.min({dim}).values",
            f"(s.to(wide) / 9e3).logsumexp({dim})",
            "s.amax()",
        )
        places = f"s.argmin({dim})", f"s.max({dim}).indices", f"(s < 3).sum({dim})"
        return self.pick(*values) if self.trains or self.chance(0.4) else f"{self.pick(*places)}.to(wide)"

    # Sums over pairs

    def pairs(self):
        lead, depth = self.pick([], [], ["B"]), self.pick(1, 2, 3, 3, 6, 20)
        x, z = (self.new(name, [*lead, length, depth], scale=depth**-0.5) for name, length in ("xM", "zN"))
        self.add(f"d = {x}[..., None, :] - {z}[..., None, :, :]", "r = d.square().sum(-1)")
        self.add(f"k = {self.pick('(-r).exp()', '(r + 0.1).rsqrt() ** 3 / 9', '1 / (1 + r)', '(-r).softmax(-1)')}")
        kind = self.random.randrange(5)
        if kind < 2:
            self.add(f"y = k @ {self.new('b', self.pick(['N'], [*lead, 'N', self.pick(1, 3, 9)]))}")
        elif kind == 2:
            self.add(f"y = (d * k[..., None]).sum({self.pick(-2, -3)})")
        elif kind == 3:
            self.add(f"y = {self.pick('k.mean()', 'k.sum(-1).mean() + k.sum(-2).square().mean()', 'k.mT @ ' + x)}")
        else:
            self.add(
                "f = -(-r.to(wide)).logsumexp(-1, True)",
                "g = -(f - r).logsumexp(-2, True)",
                "y = (g - r).logsumexp(-1)",
            )
