"""Chat with a small language model, and see its tokens per second. It needs the `benchmarks` extra.

python examples/chat.py --weights int8 "Why is the sky blue?"     # with no question, it asks for them
"""

import argparse
import functools
import sys
import time

import torch
import transformers

import refcompiler

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("questions", nargs="*")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--weights", choices=["float32", "bf16", "int8"], default="bf16")
parser.add_argument("--context", type=int, default=512, help="the tokens that the cache holds")
parser.add_argument("--tokens", type=int, default=128, help="the most in one answer")
parser.add_argument("--eager", action="store_true", help="compile nothing, for comparison")
args = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
dtype = torch.float32 if args.weights == "float32" else torch.bfloat16
model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
if args.weights == "int8":
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
cache = transformers.StaticCache(model.config, args.context)

# With a static cache, every step after the prompt has the same shapes. So one compile serves the whole chat.
eager = model.forward
compiled = eager if args.eager else refcompiler.compile(eager, fullgraph=True)
model.forward = functools.wraps(eager)(
    lambda **inputs: (compiled if inputs["input_ids"].shape[1] == 1 else eager)(**inputs)
)


class TimedStreamer(transformers.TextStreamer):
    def __init__(self) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(tokens)


def encode(messages: list[dict[str, str]]) -> transformers.BatchEncoding:
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


if not args.questions:
    print("Type a question. Ctrl-D ends the chat.")
messages = []
for question in filter(None, map(str.strip, args.questions or sys.stdin)):
    messages.append({"role": "user", "content": question})
    while messages and encode(messages).input_ids.shape[1] + args.tokens > args.context:
        del messages[:2]  # forget the oldest turn
    if not messages:
        print("That question and its answer do not fit. Raise --context, or lower --tokens.")
        continue
    prompt, streamer = encode(messages), TimedStreamer()
    cache.reset()
    tokens = model.generate(**prompt, cache=cache, max_new_tokens=args.tokens, streamer=streamer)
    answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})
    # The streamer is given the prompt, its first token, and a second that may have waited for the compile.
    if len(steady := streamer.times[2:]) > 1:
        print(f"[{(len(steady) - 1) / (steady[-1] - steady[0]):.1f} tokens per second]")
