"""`layoutalg quantize --method gptq`. The forward passes need PyTorch, so they load by name."""

from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

from rich.console import Console
from rich.progress import Progress

from layoutalg.checkpoints.quantizing.model import Plan
from layoutalg.checkpoints.read.checkpoint import Checkpoint
from layoutalg.errors import QuantizationError
from layoutalg.quant.tensor import QuantizedTensor


def check_options(method: str, calibration: Path | None) -> None:
    """Refuse what cannot run, before a model is downloaded."""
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


def run_gptq(model: Checkpoint, plan: Plan, text: Path, tokens: int) -> dict[str, QuantizedTensor]:
    """Quantize the planned weights that the text's tokens reach."""
    console, axes = Console(stderr=True), plan.choice.axes
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Calibrating", total=len(axes))
        calibrate = resolve_name("refkernels.nn.calibration:calibrate_checkpoint")
        arguments = model, axes, plan.scheme, plan.scales, text, tokens
        return dict(calibrate(*arguments, lambda: progress.advance(task)))
