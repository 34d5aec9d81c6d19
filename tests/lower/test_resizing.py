"""`interpolate` and its gradient are generated, in every mode and layout, and leave symbolic sizes symbolic."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import CPU, Counted, leaf

SETTINGS = [
    {"scale_factor": 2},
    {"scale_factor": 3, "mode": "nearest-exact"},
    {"size": (4, 25)},
    {"scale_factor": (0.6, 2), "mode": "bilinear"},
    {"size": (1, 31), "mode": "bilinear", "align_corners": True},
    {"size": (7, 13), "mode": "bicubic"},
]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_images(one_target, layout):
    def fn(images):
        return [F.interpolate(image, **settings) for image, settings in zip(images, SETTINGS, strict=True)]

    image = torch.randn(2, 19, 7, 18).contiguous(memory_format=layout).requires_grad_()
    assert not one_target.check(fn, [image] * len(SETTINGS), tolerance=1e-4).library_calls


def test_signals_volumes_and_bytes():
    def fn(signal, volume, pixels):
        linear = F.interpolate(signal, size=50, mode="linear"), F.interpolate(volume, (3, 7, 2), mode="trilinear")
        return *linear, F.interpolate(pixels, size=(9, 4))

    pixels = torch.randint(256, (1, 3, 5, 6), dtype=torch.uint8)
    assert not CPU.check(fn, leaf(2, 3, 17, dtype=torch.float64), leaf(1, 2, 4, 5, 6), pixels).library_calls


def test_symbolic_sizes_stay_symbolic():
    def fn(x, y):
        return F.interpolate(x, scale_factor=2), F.interpolate(x, y.shape, mode="bilinear")

    counted = Counted(CPU, fn, dynamic=True)
    for size, wanted in (((5, 9), (11, 7)), ((12, 7), (12, 30))):
        counted.check(leaf(2, 3, *size), torch.ones(wanted), tolerance=1e-4)
    assert counted.graphs == ["forward", "backward"] and not counted.library_ops


@pytest.mark.parametrize(("mode", "rank"), [("nearest", 1), ("nearest", 2), ("nearest-exact", 3), ("bilinear", 2)])
def test_an_empty_batch_is_resized_and_an_empty_image_gets_eagers_error(mode, rank):
    def fn(x):
        return F.interpolate(x, size=[4] * rank, mode=mode)

    rest = [3] * (rank - 1)
    CPU.check(fn, leaf(0, 2, 3, *rest))
    for shape, words in ((1, 2, 0), "should be greater than 0, but got input"), ((1, 0, 3), "Non-empty"):
        with pytest.raises(RuntimeError, match=rf"(?s){words}.*F\.interpolate") as raised:
            CPU.compile(fn)(torch.randn(*shape, *rest))
        assert not isinstance(raised.value, torch._dynamo.exc.BackendCompilerFailed)
