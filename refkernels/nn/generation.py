"""`refkernels generate`: streams a model's answer, and times it."""

import sys
import warnings
from time import perf_counter
from typing import Any

import torch

from layoutalg import CheckpointError
from layoutalg.display import printable
from layoutalg.quant.placement import has_gpu
from refkernels.nn.packed import PackedWeight
from refkernels.nn.pretrained import from_pretrained


class Clock:
    """A streamer for `generate` that notes when each token comes, and passes it on."""

    def __init__(self, streamer: Any = None) -> None:
        self.times: list[float] = []
        self._streamer = streamer

    def put(self, tokens: Any) -> None:
        self.times.append(perf_counter())  # the first call brings the prompt
        if self._streamer:
            self._streamer.put(tokens)

    def end(self) -> None:
        if self._streamer:
            self._streamer.end()


def encode_prompt(tokenizer: Any, prompt: str) -> Any:
    """The model's inputs, as a user's turn if it is a chat model."""
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt")
    turn = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")


def choose_device(asked: str | None) -> str:
    return asked or ("cuda" if has_gpu() and torch.cuda.is_available() else "cpu")


def run(source: str, prompt: str, max_tokens: int, device: str | None, **options: Any) -> None:
    """The options are `from_pretrained`'s."""
    device = choose_device(device)
    model = from_pretrained(source, device=device, **options)
    if not model.can_generate():
        raise CheckpointError(f"{type(model).__name__} does not generate text")
    if not any(isinstance(weight, PackedWeight) for weight in model.parameters()):
        warnings.warn(
            "no weight is quantized, so PyTorch's own kernels run; see `layoutalg quantize`",
            stacklevel=1,
        )
    from transformers import AutoTokenizer, TextStreamer

    class Printer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            safe = "\n".join(map(printable, text.expandtabs().split("\n")))
            print(safe, end="\n" if stream_end else "", flush=True)

    tokenizer = AutoTokenizer.from_pretrained(model.config.name_or_path, trust_remote_code=False)
    inputs = encode_prompt(tokenizer, prompt).to(device)
    if not inputs["input_ids"].numel():
        raise CheckpointError(
            "the prompt has no tokens: it is empty, or the model has no tokenizer"
        )
    clock = Clock(Printer(tokenizer, skip_prompt=True, skip_special_tokens=True))
    with torch.inference_mode():
        model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, streamer=clock)
    # The prompt's pass and the first step after it compile kernels, so the rate leaves them out.
    start, first, *later = clock.times
    rate = (
        f", then {(len(later) - 1) / (later[-1] - later[0]):.1f} tokens a second"
        if later[1:]
        else ""
    )
    print(
        f"{len(later) + 1} tokens on {device}: the first after {first - start:.2f} s{rate}",
        file=sys.stderr,
    )
