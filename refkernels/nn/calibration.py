"""`layoutalg quantize --method gptq`: a checkpoint's model, run on a text.

The chosen weights are read one at a time as the text reaches them, and are packed from then on.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import layoutalg as la
from layoutalg import QuantizedTensor, Scheme
from layoutalg.checkpoints.quantizing.scales import TensorScales, naming_errors
from layoutalg.checkpoints.read.checkpoint import Checkpoint
from layoutalg.quant import recipes
from refkernels.nn import experts, gptq
from refkernels.nn.deferred import Deferred
from refkernels.nn.loader import Loader
from refkernels.nn.quantizer import attach, revert_names
from refkernels.nn.text import read_tokens, split_windows


def calibrate_checkpoint(
    checkpoint: Checkpoint,
    axes: Mapping[str, int],
    scheme: Scheme,
    scales: TensorScales,
    text: Path,
    tokens: int,
    advance: Callable[[], None],
) -> dict[str, QuantizedTensor]:
    """The weights in `axes` that the text's tokens reach. `advance` is called for each."""
    ids = read_tokens(checkpoint.folder, text, tokens, "calibration text")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Loader(checkpoint, unread=axes).load(dtype=torch.float32, device_map={"": device})
    if hasattr(model.config, "rescale_every"):
        model.config.rescale_every = 0  # RWKV would divide its weights, which are to be saved
    sources, flipped = {}, {}
    for name, weight in model.named_parameters():
        if isinstance(weight, Deferred):
            sources[name], owner = weight.sources, model.get_submodule(name.rpartition(".")[0])
            flipped[name] = -2 if experts.is_transposed(owner) else -1

    def quantize_matrix(name: str, expert: int, matrix: Any, hessian: Any) -> QuantizedTensor:
        weight = model.get_parameter(name)
        stored = sorted(sources[name], key=order.__getitem__)
        source = stored[expert * len(stored) // len(weight)]
        scale = scales.get(source)
        if scale is None and scheme.tensor_scale and checkpoint[source].size > weight.numel():
            # transformers cut this layer from a fused one, whose parts must share a tensor scale.
            scale = float(recipes.tensor_scale(scheme, abs(checkpoint[source]).max()))
        how = gptq.choose_method(scheme, hessian)
        with naming_errors(source):
            return la.quantize(matrix, scheme, how, hessian=hessian, tensor_scale=scale)

    def advance_sources(name: str) -> None:
        for _ in sources[name]:
            advance()

    order = {name: place for place, name in enumerate(checkpoint)}
    packer = gptq.Packer(model, flipped, quantize_matrix, advance_sources)
    attach(model)
    packer.calibrate(split_windows(model, ids))
    done = {n: model.get_parameter(n).quantized() for n in sources if n not in packer.waiting}
    prefix = f"{model.base_model_prefix}."
    found = {}
    for name, q in revert_names(model, done).items():  # a file may lack the prefix, or have it
        for stored in axes.keys() & {name, name.removeprefix(prefix), prefix + name}:
            if isinstance(q, QuantizedTensor):
                found[stored] = q.to_rows()
    return found
