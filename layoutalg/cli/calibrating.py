"""`layoutalg quantize --method gptq`. The forward passes need PyTorch, so they load by name."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

from rich.console import Console
from rich.progress import Progress

from layoutalg.checkpoints import models
from layoutalg.checkpoints.checkpoint import Checkpoint
from layoutalg.checkpoints.encoding import some
from layoutalg.errors import QuantizationError
from layoutalg.quant.recipes import SEARCHED
from layoutalg.scheme import Scheme


def check_options(method: str, calibration: Path | None) -> None:
    """Before a model is downloaded."""
    if (method == "gptq") != (calibration is not None):
        raise QuantizationError(
            "--method gptq and --calibration go together: it learns from a text like those "
            "that the model will read"
        )
    if calibration is None:
        return
    if not calibration.is_file():
        raise QuantizationError(f"there is no calibration file {str(calibration)!r}")
    if not all(map(find_spec, ("torch", "transformers"))):
        raise QuantizationError(
            "gptq runs the model on the calibration text, which needs the torch extra; "
            "in the checkout, run: pip install '.[torch]'"
        )


def by_gptq(
    model: Checkpoint, chosen: Sequence[str], scheme: Scheme, text: Path, tokens: int
) -> tuple[models.Quantizer, list[str]]:
    """The quantizer, and a note on the weights that had no inputs to learn from."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Calibrating", total=len(chosen))
        calibrated = resolve_name("refkernels.nn.calibration:calibrated")
        try:
            done = calibrated(model, chosen, scheme, text, tokens, lambda: progress.advance(task))
        except UnicodeDecodeError as error:
            raise QuantizationError(f"{str(text)!r} is not UTF-8 text: {error}") from None
    method = "search" if scheme.block_scale in SEARCHED else "absmax"
    rounded, rest = models.rounding(model, scheme, method, {}), [n for n in chosen if n not in done]
    notes = [f"by {method}, since no calibration token reached them: {some(rest)}"] if rest else []
    return lambda name, shared: done.get(name) or rounded(name, shared), notes
