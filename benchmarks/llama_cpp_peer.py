"""llama.cpp as a peer in decoding, called in this process so that its samples interleave with ours.

It needs the packages `llama-cpp-python`, built for the processor, and `gguf`. It gets a Llama of the same shapes with
random weights, which serve for timing alone.
"""

import ctypes
import importlib.util
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch

from benchmarks.generation import CACHE_LENGTH, NEW_TOKENS, PROMPT_LENGTH

_TYPES = {"float32": "F32", "bf16": "BF16", "fp16": "F16", "int8": "Q8_0", "int4": "Q4_0"}


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("llama_cpp", "gguf"))


def _matrix_shapes(config: Any) -> dict[str, tuple[int, int]]:
    """By their names in a GGUF file. The embedding table is the output layer too."""
    width, inner = config.hidden_size, config.intermediate_size
    shared = width // config.num_attention_heads * config.num_key_value_heads
    layer = {
        "attn_q": (width, width),
        "attn_k": (shared, width),
        "attn_v": (shared, width),
        "attn_output": (width, width),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    shapes = {f"blk.{k}.{name}": shape for k in range(config.num_hidden_layers) for name, shape in layer.items()}
    return {"token_embd": (config.vocab_size, width), **shapes}


def _write_model(path: Path, config: Any, weights: str) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    kind = gguf.GGMLQuantizationType[_TYPES[weights.partition("-")[0]]]
    for name, (rows, columns) in _matrix_shapes(config).items():
        # Quantizing takes long, so the rows repeat.
        some = torch.from_numpy(gguf.quantize(torch.randn(64, columns).mul(0.02).numpy(), kind))
        writer.add_tensor(f"{name}.weight", some[torch.arange(rows) % len(some)].numpy(), raw_dtype=kind)
    norms = (f"blk.{k}.{name}" for k in range(config.num_hidden_layers) for name in ("attn_norm", "ffn_norm"))
    for name in ("output_norm", *norms):
        writer.add_tensor(f"{name}.weight", torch.ones(config.hidden_size).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Decoder:
    """A call makes NEW_TOKENS tokens for each of `batch` sequences, greedily, as the other contenders do."""

    def __init__(self, config: Any, weights: str, batch: int) -> None:
        import llama_cpp

        self.library, self.tokens = llama_cpp, list(range(batch))
        self.logits_type = ctypes.c_float * (batch * config.vocab_size)
        llama_cpp.llama_backend_init()
        with tempfile.TemporaryDirectory() as folder:
            _write_model(path := Path(folder) / "model.gguf", config, weights)
            model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not model:
            raise RuntimeError("llama.cpp did not load the model")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = batch * CACHE_LENGTH, batch
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.batch = llama_cpp.llama_batch_init(batch, 0, 1)
        weakref.finalize(self, _free, llama_cpp, self.batch, self.context, model)
        for position in range(PROMPT_LENGTH - 1):
            self._decode(position)

    def _decode(self, position: int) -> None:
        batch = self.batch
        batch.n_tokens = len(self.tokens)
        for row, token in enumerate(self.tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, True
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, row
        if status := self.library.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        memory = self.logits_type.from_address(ctypes.addressof(self.library.llama_get_logits(self.context).contents))
        self.tokens = torch.frombuffer(memory, dtype=torch.float32).view(len(self.tokens), -1).argmax(-1).tolist()

    def __call__(self) -> None:
        for position in range(PROMPT_LENGTH - 1, PROMPT_LENGTH - 1 + NEW_TOKENS):
            self._decode(position)
        self.library.llama_memory_seq_rm(self.library.llama_get_memory(self.context), -1, PROMPT_LENGTH - 1, -1)


def _free(library: Any, batch: ctypes.Structure, context: int, model: int) -> None:
    library.llama_batch_free(batch)
    library.llama_free(context)
    library.llama_model_free(model)
