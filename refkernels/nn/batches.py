"""A calibration batch: how a model is called on it, and which of its tokens are padding."""

import inspect
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from layoutalg import QuantizationError

_DECODED_TOKENS = 32
"""The length of the answer that an encoder-decoder writes for a batch of audio or images."""
_NO_LABEL = -100


class Batch:
    """`run()` calls the model on its device, with no cache and with a decoder's inputs."""

    def __init__(self, model: Any, batch: Any) -> None:
        if not isinstance(batch, Tensor | Mapping | tuple | list):
            raise QuantizationError(
                f"a calibration batch is a tensor, a tuple or a dict, not a {type(batch).__name__};"
                " pass what the model's tokenizer or processor gives with return_tensors='pt'"
            )
        first, names = next(model.parameters()), inspect.signature(model.forward).parameters
        if isinstance(batch, Mapping):
            given: Any = (), dict(batch)
        else:
            given = (batch,) if isinstance(batch, Tensor) else tuple(batch), {}
        args, named = tree_map_only(
            Tensor,
            lambda x: x.to(first.device, first.dtype if x.is_floating_point() else None),
            given,
        )
        bound = dict(zip(names, args, strict=False)) | named
        masks = [bound.get("attention_mask")]
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            if "decoder_attention_mask" in bound:
                masks.append(bound["decoder_attention_mask"])
            elif own := bound.keys() & {"labels", "decoder_input_ids"}:
                masks.append(bound[max(own)] != _NO_LABEL)
            if not bound.keys() & {"labels", "decoder_input_ids", "decoder_inputs_embeds"}:
                if "input_ids" in bound:
                    named["decoder_input_ids"] = bound["input_ids"]
                elif model.can_generate():
                    answer = model.generate(**bound, max_new_tokens=_DECODED_TOKENS)
                    named["decoder_input_ids"] = answer
        if "use_cache" in names and "use_cache" not in bound:
            named["use_cache"] = False
        self.run = partial(model, *args, **named)
        self._masks = [m != 0 for m in masks if isinstance(m, Tensor) and m.ndim == 2]

    def drop_padding(self, x: Tensor) -> Tensor:
        """The rows of a layer's input, less those that every mask of their shape calls padding."""
        masks = [m.flatten() for m in self._masks if x.shape[:-1] in (m.shape, (m.numel(),))]
        rows = x.reshape(-1, x.shape[-1])
        return rows[reduce(torch.logical_or, masks).to(x.device)] if masks else rows
