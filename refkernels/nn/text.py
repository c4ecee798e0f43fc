"""A text file as sequences of tokens, for GPTQ and for comparing models."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from layoutalg import CheckpointError

WINDOW = 512
"""The longest sequence that a text is cut into."""
_CHARACTERS_A_TOKEN = 16
"""More than any text needs, so that the rest of a long file is not read."""


def read_tokens(folder: Any, text: Path, count: int, what: str) -> Tensor:
    """The first `count` tokens of a UTF-8 file, by the tokenizer in a model's folder."""
    from transformers import AutoTokenizer

    try:
        with text.open(encoding="utf-8-sig") as file:
            sample = file.read(count * _CHARACTERS_A_TOKEN)
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{str(text)!r} is not UTF-8 text: {error}") from None
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    ids = tokenizer(sample, verbose=False)["input_ids"][:count]
    if len(ids) < 2 or not sample.strip():
        raise CheckpointError(f"the {what} is empty, or the model has no tokenizer")
    if len(ids) < count:
        warnings.warn(f"the {what} has only {len(ids):,} of the {count:,} tokens", stacklevel=2)
    return torch.tensor(ids)


def split_windows(model: Any, ids: Tensor) -> list[Tensor]:
    """Cut tokens into batches of one sequence, of even lengths that the model can take."""
    if getattr(model, "main_input_name", "input_ids") != "input_ids":
        raise CheckpointError(
            f"{type(model).__name__} does not read text; call refkernels.nn.quantize with "
            "calibration batches of its own kind"
        )
    config = model.config.get_text_config() if hasattr(model, "config") else None
    # RoBERTa's positions start at 2, and XLNet gives -1 for no limit.
    longest = (getattr(config, "max_position_embeddings", None) or 0) - 2
    length = longest if 0 < longest < WINDOW - 2 else WINDOW
    return [part[None] for part in ids.tensor_split(-(-len(ids) // length))]
