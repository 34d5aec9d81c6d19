"""The six failures that refcompiler was written to end."""

import contextlib
import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import refcompiler
from benchmarks.accuracy import relative_error
from tests.harness import CPU, FROM_TORCH_2_16, Counted, leaf

region = torch.compiler.nested_compile_region

# 1. fp16 training through nested_compile_region


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate = nn.Linear(8, 8), nn.Linear(8, 8)

    @region
    def forward(self, x):
        hidden = F.silu(self.up(x))
        with torch.autocast(x.device.type, enabled=False):
            return x + self.gate(hidden.float())


def scaled_training(model, call, device):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, init_scale=2.0**19)
    torch.manual_seed(1)
    scales = []
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = call(torch.randn(4, 8).to(device)).square().sum() / 8
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales, model.state_dict()


def test_regions_train_in_fp16_with_a_grad_scaler(target):
    theirs = nn.Sequential(Block(), Block()).to(target.tensors)
    ours = copy.deepcopy(theirs)
    scales, weights = scaled_training(theirs, theirs, target.tensors)
    assert 1 < len(set(scales)) < len(scales), "some steps should overflow and be skipped, and some not"
    got = scaled_training(ours, target.compile(ours, fullgraph=True), target.tensors)
    torch.testing.assert_close(got, (scales, weights), rtol=1e-3, atol=1e-4)


def test_regions_train_through_torch_compile():
    theirs = nn.Sequential(Block(), Block())
    ours = copy.deepcopy(theirs)
    got = scaled_training(ours, torch.compile(ours, backend="refcompiler", fullgraph=True), "cpu")
    torch.testing.assert_close(got, scaled_training(theirs, theirs, "cpu"), rtol=1e-3, atol=1e-4)


def test_one_region_under_two_autocast_settings():
    product = region(lambda x, w: x @ w)

    def fn(x, w):
        full = product(x, w)
        with torch.autocast("cpu", torch.bfloat16):
            low = product(x, w)
        return full, torch.ones(2, dtype=low.dtype), low, product(x, w)

    CPU.check(fn, leaf(3, 4), leaf(4, 4), fullgraph=True)
    inputs, through_pytorch = (leaf(3, 4), leaf(4, 4)), torch.compile(fn, backend="refcompiler")
    if FROM_TORCH_2_16:  # Dynamo traces the region once for each setting
        torch.testing.assert_close(through_pytorch(*inputs), fn(*inputs))
        return
    with pytest.raises(refcompiler.RefcompilerError, match=r"(?s)test_founding_failures\.py.*refcompiler\.compile"):
        through_pytorch(*inputs)


def test_a_region_may_enter_autocast_itself():
    @region
    def block(x):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ x.T).float().tanh() @ x.sin()

    CPU.check(lambda x: block(block(x.cos()).float()), leaf(3, 4), fullgraph=True)


def test_nested_regions_with_sizes_read_from_data_through_torch_compile(whole_graphs):
    inner = region(lambda x: x.sin() + torch.tensor([1.0, 2.0]))
    outer = region(lambda x: (inner(inner(x)), x[x > 0].sum()))

    def fn(x):
        y, first = outer(x)
        z, second = outer(y - 1)
        return z * first + second

    x, compiled = leaf(5, 2), torch.compile(fn, backend="refcompiler", fullgraph=True)
    torch.testing.assert_close(*((y := f(x), torch.autograd.grad(y.sum(), x)) for f in (compiled, fn)))


# 2. Longformer training


def test_longformer_trains_with_graph_trees(one_target):
    pytest.importorskip("transformers")
    from tools.compiled_away import ARCHITECTURES

    theirs, inputs = ARCHITECTURES["Longformer"].build(one_target.tensors)
    ours = copy.deepcopy(theirs)
    compiled = Counted(one_target, ours, mode="reduce-overhead")

    def train(model, call):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(3):  # to warm up, record and replay
            optimizer.zero_grad()
            losses.append(call(*inputs)[0])
            losses[-1].backward()
            optimizer.step()
        return losses, model.state_dict()

    torch.testing.assert_close(train(ours, compiled.compiled), train(theirs, theirs))
    assert "backward" in compiled.graphs


def test_host_and_device_work_share_a_graph(target, whole_graphs):
    def fn(x, lengths):
        chunks = (lengths.sum() // 4).item()  # `lengths` stays on the CPU
        torch._check(chunks * 4 == x.size(0))
        return x.view(chunks, 4, 3).softmax(1) * lengths.float().mean() + lengths.to(x.device)

    compiled = target.compile(fn, mode="reduce-overhead", fullgraph=True)
    for lengths in torch.tensor([[2, 3, 3], [1, 1, 6], [4, 4, 1], [5, 2, 2]]):
        x = target.copy(leaf(8, 3))
        got, want = ((y := f(x, lengths), torch.autograd.grad(y.square().sum(), x)) for f in (compiled, fn))
        torch.testing.assert_close(got, want)


# 3. nn.TransformerEncoder under autocast


def encoder(device="cpu"):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=device)
    return nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)


@contextlib.contextmanager
def no_fast_path():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_the_encoder_leaves_its_fast_path_under_autocast(target):
    model, x = encoder(target.tensors), torch.randn(2, 5, 8, device=target.tensors)
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=x.device)
    compiled = Counted(target, model, fullgraph=True)
    torch.testing.assert_close(compiled.compiled(x), model(x))
    with torch.autocast(target.tensors, torch.bfloat16):
        got = compiled.compiled(x, src_key_padding_mask=padding), compiled.compiled(x)
        with no_fast_path():
            want = model(x, src_key_padding_mask=padding), model(x)
    torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-2)
    for graph in compiled.seen[1:]:
        products = graph.aten.graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default)
        assert {node.meta["val"].dtype for node in products} == {torch.bfloat16}


def test_other_threads_keep_the_fast_path_while_we_trace():
    model, x, seen = encoder(), torch.randn(2, 5, 8), []

    def eager_dtype():
        with torch.autocast("cpu", torch.bfloat16):
            seen.append((torch.backends.mha.get_fastpath_enabled(), model(x).dtype))

    @torch.compiler.assume_constant_result
    def during_tracing():
        thread = threading.Thread(target=eager_dtype)
        thread.start()
        thread.join()

    eager_dtype()
    with torch.autocast("cpu", torch.bfloat16):
        CPU.compile(lambda x: during_tracing() or model(x))(x)
    eager_dtype()
    assert seen == [seen[0]] * 3


def test_torch_compile_names_the_way_to_an_encoder_under_autocast():
    model, x = encoder(), torch.randn(2, 5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        CPU.compile(model)(x)  # this must leave nothing behind
        with pytest.raises(refcompiler.RefcompilerError, match=r"refcompiler\.compile"):
            torch.compile(model, backend="refcompiler")(x)


# 4. The Whisper decoder


@pytest.fixture(scope="module")
def whisper():
    transformers = pytest.importorskip("transformers")
    kind = transformers.WhisperForConditionalGeneration
    try:
        return kind.from_pretrained("openai/whisper-tiny", local_files_only=True).eval()
    except OSError:
        torch.manual_seed(0)
        return kind(transformers.WhisperConfig()).eval()  # the default sizes are whisper-tiny's


def test_whisper_decodes_eagers_tokens_under_autocast(whisper, one_target):
    from transformers import EncoderDecoderCache, StaticCache

    device, frames = one_target.tensors, 8 if one_target.emulate else 64
    whisper = whisper.to(device)
    decoder, config = whisper.model.decoder, whisper.config
    memory = torch.randn(1, frames, config.d_model).to(device)

    def decode(step):
        cache = EncoderDecoderCache(StaticCache(config, max_cache_len=8), StaticCache(config, max_cache_len=frames))
        tokens, states = [torch.tensor([[config.decoder_start_token_id]], device=device)], []
        for call in (decoder, *[step] * 4):  # the first step fills the cross-attention cache
            with torch.no_grad(), torch.autocast(device, torch.bfloat16):
                states.append(call(tokens[-1], encoder_hidden_states=memory, past_key_values=cache)[0])
            tokens.append(whisper.proj_out(states[-1]).argmax(-1))
        return torch.cat(tokens, 1).tolist(), torch.cat(states)

    compiled = Counted(one_target, decoder, mode="reduce-overhead", fullgraph=True)
    (got, states), (want, eager_states) = decode(compiled.compiled), decode(decoder)
    assert got == want and compiled.graphs == ["inference"]
    assert relative_error(states, eager_states) < 2e-2


# 5. Compiled autograd


def backward_compiled(compile_fn, loss):
    with torch._dynamo.compiled_autograd._enable(compile_fn):
        loss.backward()


def test_compiled_autograd(target):
    theirs = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6)).to(target.tensors)
    ours, counted = copy.deepcopy(theirs), []

    def compile_fn(graph):
        counted.append(Counted(target, graph, fullgraph=True))
        return counted[-1].compiled

    for _ in range(2):  # the first sets each gradient, and the second adds to it
        ids = torch.randint(9, (5,), device=target.tensors)
        theirs(ids).sin().sum().backward()
        backward_compiled(compile_fn, ours(ids).sin().sum())
        torch.testing.assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])
    assert [call.graphs for call in counted] == [["inference"]] * 2
    assert all(op.startswith("aten.mm") for call in counted for op in call.library_ops)


def test_compiled_autograd_after_a_compiled_forward():
    def step(x, w):
        (x @ w).softmax(0).square().sum().backward()

    x, ours = torch.randn(3, 4), leaf(4, 2)
    theirs = CPU.copy(ours)
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled = Counted(CPU, step)
        compiled.compiled(x, ours)
    step(x, theirs)
    torch.testing.assert_close(ours.grad, theirs.grad)
    assert compiled.graphs[0] == "forward" and compiled.graphs[-1] == "inference"


def test_compiled_autograd_gives_a_sparse_gradient():
    ours = nn.Embedding(9, 4, sparse=True)
    theirs, ids = copy.deepcopy(ours), torch.tensor([1, 2, 1])
    backward_compiled(CPU.compile, ours(ids).sin().sum())
    theirs(ids).sin().sum().backward()
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)


@pytest.mark.parametrize("by_config", [False, True])
def test_compiled_autograd_names_the_node_that_it_cannot_take(target, by_config):
    loss = torch.sparse.mm(torch.eye(3, device=target.tensors).to_sparse(), target.copy(leaf(3, 2))).sum()
    with pytest.raises(refcompiler.RefcompilerError) as caught, torch._dynamo.config.patch(compiled_autograd=by_config):
        target.compile(lambda: loss.backward())() if by_config else backward_compiled(target.compile, loss)
    for part in ("SparseAddmmBackward0", "loss.backward()", "test_founding_failures.py", "compiled autograd off"):
        assert part in str(caught.value)


# 6. Bicubic upsampling


def test_bicubic_upsampling(target):
    def fn(x):
        scaled = F.interpolate(x, scale_factor=(1.7, 0.6), mode="bicubic")
        return scaled + 1, F.interpolate(x * 2, (13, 4), mode="bicubic", align_corners=True)

    compiled = Counted(target, fn, dynamic=True, fullgraph=True)
    for height, width in (5, 7), (6, 9):
        compiled.check(leaf(2, 3, height, width), tolerance=1e-4)
    assert compiled.graphs == ["forward", "backward"]
