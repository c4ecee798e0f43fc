"""The `layoutalg` command."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from layoutalg.checkpoints import conventions, inspection, models
from layoutalg.checkpoints.checkpoint import load, opened
from layoutalg.checkpoints.tools import COMPRESSED, WRITABLE
from layoutalg.cli import calibrating, printing, writing
from layoutalg.cli.terminal import one_line_errors
from layoutalg.display import printable
from layoutalg.errors import CheckpointError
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
From = Annotated[
    str | None,
    typer.Option(
        "--from",
        help=f"One of {', '.join(conventions.names())}. Needed only if the files cannot tell.",
    ),
]
_TO = f"The convention to write: {', '.join(WRITABLE)}."


@app.command()
def inspect(
    source: Source,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    convention: From = None,
) -> None:
    """List tensors, schemes, sizes and anomalies such as NaN scales."""
    with one_line_errors():
        report = inspection.inspect(opened(source, convention))
        if as_json:
            print(json.dumps(report, indent=2))
        else:
            printing.table(report)


@app.command()
def quantize(
    source: Source,
    target: Target,
    scheme: Annotated[
        str, typer.Option(help="nvfp4, mxfp4, int4, int8, or such as int4-block128, int8-tensor.")
    ] = "nvfp4",
    method: Annotated[
        str, typer.Option(help="absmax, search for less error, or gptq for the least.")
    ] = "absmax",
    convention: Annotated[
        str | None,
        typer.Option(
            "--to",
            "--convention",
            help=f"{_TO} By default compressed-tensors, if it holds the scheme.",
        ),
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
        kind = Scheme.named(scheme)
        calibrating.check_options(method, calibration)
        convention = convention or ("compressed-tensors" if kind.value == "e2m1" else "layoutalg")
        original = writing.source_for(target, source, None, overwrite)
        model, notes = writing.arranged(original, convention)
        reasons = models.reasons_to_keep(model, kind, skip or (), only or ())
        chosen = [name for name, reason in reasons.items() if reason is None]
        weights = {} if importance is None else load(importance)
        quantizer = models.rounding(model, kind, method, weights)
        if calibration:
            quantizer, unreached = calibrating.by_gptq(model, chosen, kind, calibration, tokens)
            notes += unreached
        divides = convention == COMPRESSED.name
        tensors = models.quantized_tensors(model, chosen, kind, quantizer, divides=divides)
        notes += [f"quantized {len(chosen)} of {len(model)} tensors to {kind} by {method}"]
        notes += [*printing.kept(reasons), *models.outdated(model)]
        writing.write(target, tensors, convention, "Quantizing", notes)


@app.command()
def convert(
    source: Source,
    target: Target,
    to: Annotated[str, typer.Option("--to", "--convention", help=_TO)],
    convention: From = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a checkpoint in another convention. Codes and block scales stay."""
    with one_line_errors():
        original = writing.source_for(target, source, convention, overwrite)
        if original.convention is None:
            raise CheckpointError(writing.nothing_to_convert(source, original))
        model, notes = writing.arranged(original, to)
        writing.write(target, model, to, "Converting", notes)


@app.command()
def explore(
    source: Annotated[
        str | None, typer.Argument(help="A checkpoint. Without one, a random matrix is shown.")
    ] = None,
    tensor: Annotated[
        str | None, typer.Argument(help="Its tensor's name. By default, the first 4-bit weight.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path(
        "explorer.html"
    ),
    tile: Annotated[
        str | None,
        typer.Option(
            help="k x lines, such as 128x8, or 'file' for the order of the checkpoint's file. "
            "By default, the order in which it is loaded."
        ),
    ] = None,
    words: Annotated[int, typer.Option(help="The 32-bit words that a lane loads at once.")] = 4,
    at: Annotated[str | None, typer.Option(help="The weight to open at, such as 40,300.")] = None,
    original: Annotated[
        str | None, typer.Option(help="The checkpoint before quantizing, to show the errors.")
    ] = None,
    convention: From = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
) -> None:
    """Write the explorer as one HTML page. Point at a weight to see where it lies."""
    from layoutalg.viz.explorer import page
    from layoutalg.viz.explorer.source import Source as Given

    with one_line_errors():
        output = output.expanduser()
        if output.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"the output is an .html file, and not {output.name!r}")
        if output.exists() and not overwrite:
            raise ValueError(f"{str(output)!r} exists; pass --overwrite to replace it")
        given = Given(load(source, convention) if source else None, original and load(original))
        scene = given.first(tensor or "")
        order = scene.first_order(tile if tile == "file" else _numbers(tile, "--tile", "128x8"))
        note = page.write(output, scene, scene.point(_numbers(at, "--at", "40,300")), order, words)
        print(f"wrote {printable(output)}: {scene.title}", *filter(None, [note]), sep="\n")


def _numbers(text: str | None, option: str, example: str) -> list[int] | None:
    if text is not None and not re.fullmatch(r"[(\[]?\d+([x×, ]+\d+)*[)\]]?", text):
        raise ValueError(f"{option} takes numbers such as {example}, not {text!r}")
    return None if text is None else [int(number) for number in re.findall(r"\d+", text)]
