"""GPTQ for a whole model, in one forward pass over the calibration text.

A layer's weights are read just before it runs, and dropped after. Each linear layer is quantized
when its input arrives and then runs quantized, so later layers learn to make up for earlier ones.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import layoutalg as la
from layoutalg import CheckpointError, QuantizedTensor, Scheme
from layoutalg.checkpoints.quantizing.scales import TensorScales, naming_errors
from layoutalg.checkpoints.read.checkpoint import Checkpoint
from refkernels.nn import layers
from refkernels.nn.skeleton import Skeleton

WINDOW = 512
"""The text is cut into sequences of this many tokens."""
_CHARACTERS_A_TOKEN = 16
"""More than any text needs, so that the rest of a long file is not read."""


class _Finished(Exception):
    """Ends the pass before the output head, whose logits would be the largest thing in it."""


def calibrate_checkpoint(
    checkpoint: Checkpoint,
    chosen: Collection[str],
    scheme: Scheme,
    scales: TensorScales,
    text: Path,
    tokens: int,
    advance: Callable[[], None],
) -> dict[str, QuantizedTensor]:
    """The chosen weights that the text's tokens reach. `advance` is called for each."""
    with text.open(encoding="utf-8-sig") as file:
        sample = file.read(tokens * _CHARACTERS_A_TOKEN)
    skeleton = Skeleton(checkpoint, torch.float32, "cuda" if torch.cuda.is_available() else "cpu")
    windows = _windows(skeleton, sample, tokens)
    walk = _Walk(skeleton, set(chosen), scheme, scales, advance)
    with torch.no_grad(), suppress(_Finished):
        skeleton.model(input_ids=windows.to(skeleton.device), use_cache=False)
    return walk.done


def _windows(skeleton: Skeleton, sample: str, tokens: int) -> Tensor:
    from transformers import AutoTokenizer

    config = skeleton.model.config
    if config.is_encoder_decoder:
        raise CheckpointError("calibration does not run a model with an encoder and a decoder")
    tokenizer = AutoTokenizer.from_pretrained(skeleton.checkpoint.folder, trust_remote_code=False)
    ids = tokenizer(sample, verbose=False)["input_ids"][:tokens]
    if len(ids) < 2:
        raise CheckpointError("the calibration text is empty, or the model has no tokenizer")
    longest = getattr(config.get_text_config(), "max_position_embeddings", None) or WINDOW
    count = -(-len(ids) // min(WINDOW, longest))
    return torch.tensor(ids[: len(ids) - len(ids) % count]).view(count, -1)


class _Walk:
    """The hooks that read, quantize and drop weights as the pass reaches them."""

    def __init__(
        self,
        skeleton: Skeleton,
        chosen: set[str],
        scheme: Scheme,
        scales: TensorScales,
        advance: Callable[[], None],
    ) -> None:
        self.done: dict[str, QuantizedTensor] = {}
        self._skeleton, self._chosen, self._scheme, self._advance = (
            skeleton,
            chosen,
            scheme,
            advance,
        )
        self._shared_scale = scales.get
        self._last: tuple[Tensor, la.Hessian] | None = None
        model, waiting = skeleton.model, set(skeleton.sources)
        for name, module in model.named_modules():
            if type(module).__name__ in (model._no_split_modules or ()):
                own = [target for target in waiting if target.startswith(f"{name}.")]
                waiting -= {*own}
                module.register_forward_pre_hook(partial(self._read, own))
                module.register_forward_hook(self._drop)
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(partial(self._linear, f"{name}.weight"))
            elif layers.stacks_of(module):
                module.register_forward_pre_hook(partial(self._experts, name), with_kwargs=True)
        self._read(waiting)
        skeleton.tie()
        if (head := model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(self._stop)

    def _read(self, targets: Collection[str], *_: Any) -> None:
        for target in targets:
            self._skeleton.fill(target)

    def _drop(self, layer: torch.nn.Module, *_: Any) -> None:
        self._last = None
        for name, parameter in list(layer.named_parameters()):
            owner, _, last = name.rpartition(".")
            setattr(layer.get_submodule(owner), last, torch.nn.Parameter(parameter.to("meta")))

    def _stop(self, *_: Any) -> None:
        raise _Finished

    def _linear(self, target: str, layer: Any, args: tuple[Tensor, ...]) -> None:
        source = self._skeleton.sources.get(target)
        if source and not source.converter:
            self._round(source.every, layer.weight, args[0])

    def _experts(self, name: str, module: Any, args: tuple[Any, ...], named: Any) -> None:
        given = [*args, *named.values()]
        x, routing = given[0], given[1:]
        stacks = layers.stacks_of(module)
        up_names, down_names = (self._skeleton.sources[f"{name}.{s}"].by_expert for s in stacks)
        if not (up_names and down_names):
            return
        up, down = (getattr(module, stack) for stack in stacks)
        up, down = (up.mT, down.mT) if layers.is_transposed(module) else (up, down)
        for expert in range(len(up)):
            if routing:  # an error counts as much as the router weighs the expert
                token, slot = torch.where(routing[0] == expert)
                rows, weight = x[token], routing[1][token, slot, None]
            else:
                rows, weight = x.chunk(len(up))[expert], 1
            if rows.any():
                self._round(up_names[expert], up[expert], rows * weight)
                inner = layers.activated(module, rows @ up[expert].T)
                self._round(down_names[expert], down[expert], inner * weight)

    def _round(self, names: Collection[str], weight: Tensor, x: Tensor) -> None:
        """Quantize the matrices that are the lines of `weight`, and leave their values in it."""
        checkpoint = self._skeleton.checkpoint
        for name, lines in zip(names, weight.chunk(len(names)), strict=True):
            if name in self._chosen and name not in self.done:
                with naming_errors(name):
                    q = self.done[name] = la.quantize(
                        checkpoint[name],
                        self._scheme,
                        "gptq",
                        hessian=self._hessian(x),
                        tensor_scale=self._shared_scale(name),
                    )
                lines.copy_(torch.from_numpy(q.dequantize()))
                self._advance()

    def _hessian(self, x: Tensor) -> la.Hessian:
        """q, k and v read the same input, as do gate and up."""
        if self._last is None or self._last[0] is not x:
            rows = x.reshape(-1, x.shape[-1])
            self._last = x, la.Hessian((rows.T @ rows).cpu().numpy())
        return self._last[1]
