"""The `layoutalg` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from layoutalg.checkpoints.files.stored import list_some
from layoutalg.checkpoints.quantizing.model import plan_model, quantize_lazily
from layoutalg.checkpoints.read import inspection
from layoutalg.checkpoints.read.checkpoint import load, open_checkpoint
from layoutalg.checkpoints.write import dialects
from layoutalg.cli import calibrating, printing, writing
from layoutalg.cli.explore import explore
from layoutalg.cli.terminal import From, one_line_errors
from layoutalg.errors import CheckpointError
from layoutalg.quant.quantizer import check_method
from layoutalg.quant.recipes import SEARCHED
from layoutalg.scheme import Scheme

app = typer.Typer(
    help="Inspect, quantize, convert and explore 4-bit checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Source = Annotated[
    str,
    typer.Argument(
        help="A .safetensors or .gguf file, a folder, or a Hugging Face model id.",
        callback=printing.quiet_if_downloaded,
    ),
]
Target = Annotated[Path, typer.Argument(help="A folder, or a .safetensors file.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the model at TARGET.")]
_TO = f"The convention to write: {', '.join(dialects.list_writable())}."


@app.command()
def inspect(
    source: Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    convention: From = None,
) -> None:
    """List tensors, schemes, sizes and anomalies such as NaN scales.

    The exit status is 1 if a weight cannot be read or is not finite.
    """
    with one_line_errors():
        report = inspection.inspect(open_checkpoint(source, convention))
        if as_json:
            print(json.dumps(report, indent=2))
        else:
            printing.print_table(report)
    if not report["ok"]:
        raise typer.Exit(1)


@app.command()
def quantize(
    source: Source,
    target: Target,
    scheme: Annotated[
        str | None,
        typer.Option(
            help="nvfp4, mxfp4, int4, int8, or such as int4-block128, int8-tensor. "
            "By default nvfp4, and for gpt-oss its own mxfp4."
        ),
    ] = None,
    method: Annotated[
        str, typer.Option(help="absmax, search for less error, or gptq for the least.")
    ] = "absmax",
    convention: Annotated[
        str | None,
        typer.Option("--to", help=f"{_TO} By default the first that holds the model."),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(help="Leave the tensors whose names hold this pattern.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="Quantize just these, even those that are left by default."),
    ] = None,
    importance: Annotated[
        Path | None,
        typer.Option(
            help="For search: a .safetensors file with a [k] array under each weight's name."
        ),
    ] = None,
    overwrite: Overwrite = False,
    calibration: Annotated[
        Path | None,
        typer.Option(help="For gptq: a UTF-8 text to run the model on. It needs the torch extra."),
    ] = None,
    tokens: Annotated[
        int, typer.Option(min=2, help="For gptq: how many tokens of that text to use, at most.")
    ] = 32768,
) -> None:
    """Quantize a model's linear layers. Its config and tokenizer are carried over."""
    with one_line_errors():
        named = None if scheme is None else Scheme.named(scheme)
        calibrating.check_options(method, calibration)
        model = writing.open_source(source, None, target, overwrite)
        plan = plan_model(model, named, convention, skip or (), only or ())
        chosen, done = plan.choice.axes, {}
        notes = [f"quantized {len(chosen)} of {len(model)} tensors to {plan.scheme} by {method}"]
        notes += [*plan.choice.notes, *printing.list_kept(plan.choice.kept), *plan.scales.notes]
        weights = {} if importance is None else load(importance)
        check_method(plan.scheme, method, weighted=bool(weights))
        if calibration:
            done = calibrating.run_gptq(model, plan, calibration, tokens)
            method = "search" if plan.scheme.block_scale in SEARCHED else "absmax"
            if rest := [name for name in chosen if name not in done]:
                notes += [
                    f"by {method}, since no calibration token reached them: {list_some(rest)}"
                ]
        if model._quantization.fields:
            notes += ["left behind an old quantization config, in hf_quant_config.json or a header"]
        quantized = quantize_lazily(model, plan, method, weights, done)
        writing.write(target, quantized, plan.convention, overwrite, notes)


@app.command()
def convert(
    source: Source,
    target: Target,
    to: Annotated[str, typer.Option("--to", help=_TO)],
    convention: From = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a checkpoint in another convention. Codes and block scales stay."""
    with one_line_errors():
        model = writing.open_source(source, convention, target, overwrite)
        if model.convention is None:
            raise CheckpointError(
                f"{source!r} has no 4-bit weights; `quantize` makes them of floats"
            )
        writing.write(target, model, to, overwrite, [])


app.command()(explore)
