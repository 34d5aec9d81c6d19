"""Call sites that were written for Inductor run, or are told what to write."""

from fnmatch import filter as matching

import pytest
import torch
import torch._inductor

import refcompiler
from refcompiler.options import inductor


@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_each_mode_is_accepted(mode):
    for compiled in (
        refcompiler.compile(torch.neg, mode=mode),
        torch.compile(torch.neg, backend="refcompiler", mode=mode),
    ):
        assert compiled(torch.ones(1)) == -1


@pytest.mark.parametrize(
    ("key", "says"),
    [
        ("triton.cudagraphs", 'mode="reduce-overhead"'),
        ("max-autotune", 'mode="max-autotune"'),
        ("freezing", '"freeze": True'),
        ("post_grad_custom_post_pass", '"passes"'),
        ("trace.enabled", "refcompiler.explain"),
        ("fallback_random", "none is needed"),
        ("shape_padding", "none is needed"),
    ],
)
def test_a_key_is_told_its_equivalent(key, says):
    with pytest.raises(ValueError, match=f"'{key}' is an option of Inductor's: .*{says}"):
        refcompiler.compile(options={key: True})
    with pytest.raises(refcompiler.RefcompilerError, match=says):
        torch.compile(torch.neg, backend="refcompiler", options={key: True})(torch.ones(1))


def test_one_error_covers_every_key():
    keys = torch._inductor.list_options()
    with pytest.raises(refcompiler.RefcompilerError) as caught:
        refcompiler.compile(options={"fusion": True, **dict.fromkeys(keys)})
    assert len(str(caught.value).splitlines()) == len(keys)


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="Inductor's keys change with each release")
def test_each_pattern_names_a_real_key():
    keys = [*torch._inductor.list_options(), *inductor._UNLISTED]
    assert [x for x in " ".join(inductor._ADVICE).split() if not matching(keys, x)] == []
