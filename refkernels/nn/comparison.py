"""What quantizing cost a language model: `compare`, and the `refkernels compare` command."""

import glob
import shlex
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from layoutalg import QuantizationError
from layoutalg.display import printable
from refkernels.nn.generation import choose_device
from refkernels.nn.layers import Experts
from refkernels.nn.packed import PackedWeight
from refkernels.nn.pretrained import from_pretrained
from refkernels.nn.text import read_tokens, split_windows

_LISTED, _SKIPPED, _DRAWN = 10, 3, 24


@dataclass(frozen=True, repr=False)
class Comparison:
    """A quantized model beside its original. It prints as a table, and a notebook draws it."""

    perplexity: float
    original_perplexity: float
    kl: float
    """The mean KL divergence of the next token's distribution from the original's, in nats."""
    agreement: float
    """The share of places where both models find the same token the most likely."""
    layers: dict[str, float]
    """The relative error of each packed layer's output on the original's inputs, worst first."""
    skip: tuple[str, ...]
    """The patterns for `layoutalg quantize --skip` that keep the worst layers in floats."""

    def _summarize(self) -> list[str]:
        flags = " ".join(f"--skip {shlex.quote(pattern)}" for pattern in self.skip)
        return [
            f"perplexity {self.perplexity:.2f}, and the original's {self.original_perplexity:.2f}; "
            f"KL {self.kl:.4f}; agreement {self.agreement:.1%}",
            f"to keep the worst in floats: {flags}",
        ]

    def __repr__(self) -> str:
        figures, advice = self._summarize()
        worst = [f"  {error:.4f}  {name}" for name, error in list(self.layers.items())[:_LISTED]]
        return "\n".join(map(printable, [figures, "relative error of each layer:", *worst, advice]))

    def _repr_svg_(self) -> str:
        from layoutalg.viz import colours, svg  # pictures load only when they are drawn

        (figures, advice), worst = self._summarize(), list(self.layers.items())[:_DRAWN]
        canvas = svg.Canvas(figures)
        top = canvas.caption(f"The {len(worst)} layers with the most error in their output.") + 12
        for place, (name, error) in enumerate(worst):
            width, y = 240 * error / (worst[0][1] or 1), top + 16 * place
            canvas.box(50, y - 6, width, 12, colours.ORANGE if place < _SKIPPED else colours.BLUE)
            canvas.text(0, y, f"{error:.3f}")
            canvas.text(300, y, name)
        canvas.prose(0, top + 16 * len(worst), advice, sans=False)
        return canvas.finish().svg


def compare(model: torch.nn.Module, original: torch.nn.Module, tokens: Any) -> Comparison:
    """Run a quantized language model and its float original on the same tokens.

    `tokens` holds the ids of a text, which is cut into sequences of up to 512, or is `[sequences,
    length]` with no padding. Both models must predict each next token.
    """
    ids = torch.as_tensor(tokens)
    if ids.is_floating_point() or ids.ndim not in (1, 2) or ids.shape[-1] < 2 or not ids.numel():
        raise QuantizationError("tokens must be the ids of one or more sequences of two or more")
    for each in (model, original):
        if hasattr(each, "can_generate") and (
            not each.can_generate() or each.config.is_encoder_decoder
        ):
            raise QuantizationError(f"{type(each).__name__} does not predict a text's next token")
    layers, totals = _find_packed_layers(model), torch.zeros(5, dtype=torch.float64)
    if not layers or not layers.keys() <= dict(original.named_modules()).keys():
        raise QuantizationError(
            "compare takes a quantized model, and then the one it was made from"
        )
    squares: dict[str, Any] = defaultdict(float)

    def measure(name: str, _: Any, args: Any, named: Any, expected: Tensor) -> None:
        device = next(layers[name].parameters()).device
        args, named = tree_map_only(Tensor, lambda x: x.to(device), (args, named))
        found, expected = layers[name](*args, **named).float().cpu(), expected.float().cpu()
        squares[name] += torch.stack([(found - expected).square().sum(), expected.square().sum()])

    with ExitStack() as undo, torch.no_grad():
        for module in (*model.modules(), *original.modules()):
            undo.callback(setattr, module, "training", module.training)
        model.eval(), original.eval()
        for name in layers if model is not original else ():
            hook = original.get_submodule(name).register_forward_hook
            undo.enter_context(hook(partial(measure, name), with_kwargs=True))
        for window in (w for row in torch.atleast_2d(ids) for w in split_windows(original, row)):
            ours, theirs = (_predict(each, window) for each in (model, original))
            following = window[0, 1:].long().cpu()
            sums = [F.nll_loss(each, following, reduction="sum") for each in (ours, theirs)]
            sums += [F.kl_div(ours, theirs, reduction="sum", log_target=True)]
            sums += [(ours.argmax(-1) == theirs.argmax(-1)).sum(), len(following)]
            totals += torch.tensor(sums)
    means = totals[:4] / totals[4]
    errors = {name: float((a / b).sqrt()) if b else 0.0 for name, (a, b) in squares.items()}
    ranked = dict(sorted(errors.items(), key=lambda item: -item[1]))
    skip = tuple(_make_pattern(original, name) for name in list(ranked)[:_SKIPPED])
    return Comparison(*means[:2].exp().tolist(), *means[2:].tolist(), ranked, skip)  # type: ignore[call-arg]


def _find_packed_layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Experts)
        or (
            any(isinstance(weight, PackedWeight) for weight in module.parameters(recurse=False))
            and not isinstance(model.get_submodule(name.rpartition(".")[0]), Experts)
        )
    }


def _predict(model: torch.nn.Module, window: Tensor) -> Tensor:
    """The log-probabilities of each token after the first."""
    output = model(window.to(next(model.parameters()).device))
    return getattr(output, "logits", output)[0, :-1].float().log_softmax(-1).cpu()


def _make_pattern(original: Any, layer: str) -> str:
    """A part of the name that the original's files give to the layer's first weight."""
    name, weight = next(original.get_submodule(layer).named_parameters(layer))
    if hasattr(original, "base_model_prefix"):
        from refkernels.nn.quantizer import revert_names

        name = min(revert_names(original, {name: weight.to("meta")}))
        name = name.removeprefix(f"{original.base_model_prefix}.")
    return glob.escape(str(name))


def run(
    source: str, original: str, text: Path, tokens: int, device: str | None,
    dtype: str | None, activations: str | None,
) -> None:  # fmt: skip
    device = choose_device(device)
    model = from_pretrained(source, dtype=dtype, device=device, activations=activations)
    ids = read_tokens(model.name_or_path, text, tokens, "text")
    print(compare(model, from_pretrained(original, dtype=dtype, device=device), ids))
