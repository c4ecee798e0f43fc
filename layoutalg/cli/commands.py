"""The `layoutalg` command."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import partial
from math import prod
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from layoutalg.checkpoints import inspection, models, saving
from layoutalg.checkpoints.checkpoint import Checkpoint, load, opened, readable_size
from layoutalg.checkpoints.encoding import WRITABLE, Encoder, inverted
from layoutalg.checkpoints.finding import is_lone_shard
from layoutalg.checkpoints.grouping import CONVENTIONS
from layoutalg.cli.terminal import one_line_errors
from layoutalg.display import printable
from layoutalg.errors import CheckpointError
from layoutalg.quant.tensor import QuantizedTensor
from layoutalg.scheme import NVFP4, Scheme

app = typer.Typer(
    help="Inspect, quantize, convert and explore 4-bit checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Source = Annotated[
    str, typer.Argument(help="A .safetensors or .gguf file, a folder, or a Hugging Face model id.")
]
Target = Annotated[Path, typer.Argument(help="A folder, or a .safetensors file.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the model at TARGET.")]
From = Annotated[
    str | None,
    typer.Option(
        "--from", help=f"One of {', '.join(CONVENTIONS)}. Only comfy-kitchen must be named."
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
            _print_table(report)


@app.command()
def quantize(
    source: Source,
    target: Target,
    scheme: Annotated[
        str, typer.Option(help="nvfp4, mxfp4, int4, int8, or such as int4-block128, int8-tensor.")
    ] = "nvfp4",
    method: Annotated[str, typer.Option(help="absmax, or search for less error.")] = "absmax",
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
) -> None:
    """Quantize a model's linear layers. Its config and tokenizer are carried over."""
    with one_line_errors():
        kind = Scheme.named(scheme)
        convention = convention or ("compressed-tensors" if kind.value == "e2m1" else "layoutalg")
        target = _checked_target(target, overwrite)
        model = _whole(load(source))
        _check_not_in_place(model, target)
        reasons = models.reasons_to_keep(model, kind, skip or (), only or ())
        chosen = [name for name, reason in reasons.items() if reason is None]
        weights = {} if importance is None else load(importance)
        tensors = models.quantized_tensors(model, chosen, kind, method, weights)
        if convention == "compressed-tensors" and kind == NVFP4:
            tensors = (
                (n, inverted(t) if isinstance(t, QuantizedTensor) else t) for n, t in tensors
            )
        _write(model, tensors, target, convention, unchanged=False)
        print(f"quantized {len(chosen)} of {len(model)} tensors to {kind} by {method}")
        for reason, count in Counter(filter(None, reasons.values())).items():
            first = next(name for name in reasons if reasons[name] == reason)
            print(f"kept {printable(first)}{f' and {count - 1} more' * (count > 1)}: {reason}")
        _print_sizes(model, target)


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
        target = _checked_target(target, overwrite)
        model = _whole(load(source, convention))
        if model.convention is None:
            raise CheckpointError(f"{source!r} has no 4-bit weights to convert; use `quantize`")
        _write(model, model.items(), target, to, unchanged=True)
        _print_sizes(model, target)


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
        typer.Option(help="k x lines, such as 128x8. By default, the tensor's own order."),
    ] = None,
    words: Annotated[int, typer.Option(help="The 32-bit words that a lane loads at once.")] = 4,
    at: Annotated[str | None, typer.Option(help="The value to open at, such as 40,300.")] = None,
    convention: From = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
) -> None:
    """Write the explorer as one HTML page. Point at a value to see where it lies once loaded."""
    from layoutalg.viz import explorer

    with one_line_errors():
        output = output.expanduser()
        if output.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"the output is an .html file, and not {output.name!r}")
        if output.exists() and not overwrite:
            raise ValueError(f"{str(output)!r} exists; pass --overwrite to replace it")
        name, values = _chosen(load(source, convention), tensor) if source else ("", None)
        scene = explorer.Scene(values, _numbers(at, "--at", "40,300"), name)
        page = explorer.page(scene, scene.first_tile(_numbers(tile, "--tile", "128x8")), words)
        output.write_text(page, encoding="utf-8")
        print(f"wrote {printable(output)}: {scene.title}")


def _numbers(text: str | None, option: str, example: str) -> list[int] | None:
    if text is not None and not re.fullmatch(r"[(\[]?\d+([x×, ]+\d+)*[)\]]?", text):
        raise ValueError(f"{option} takes numbers such as {example}, not {text!r}")
    return None if text is None else [int(number) for number in re.findall(r"\d+", text)]


def _chosen(model: Checkpoint, name: str | None) -> tuple[str, Any]:
    """The tensor of that name, or else the first weight: a 4-bit one if there is any."""
    if name is None:
        matrices = [entry for entry in model._entries.values() if len(entry.shape) > 1]
        if not matrices:
            raise CheckpointError("the checkpoint has no matrix to show")
        name = min(matrices, key=lambda e: (not e.kind.endswith("fp4"), "embed" in e.name)).name
    if name not in model:
        near = "".join(
            f"; did you mean {n!r}?" for n in get_close_matches(name, list(model), 1, 0.3)
        )
        raise CheckpointError(f"the checkpoint has no tensor {name!r}{near}")
    return name, model[name]


def _whole(model: Checkpoint) -> Checkpoint:
    if is_lone_shard(model.files):
        raise CheckpointError(f"{model.files[0].name!r} is only one shard; name the model's folder")
    return model


def _checked_target(given: Path, overwrite: bool) -> Path:
    target = given.expanduser()
    saving.is_one_file(target)
    taken = any(target.iterdir()) if target.is_dir() else target.exists()
    if taken and not overwrite:
        raise CheckpointError(f"{str(target)!r} exists; pass --overwrite to replace it")
    return target


def _check_not_in_place(model: Checkpoint, target: Path) -> None:
    if target.exists() and any(target.samefile(path) for path in (model.folder, *model.files)):
        raise CheckpointError(f"{str(target)!r} is the source, whose floats would be lost")


def _write(
    model: Checkpoint,
    tensors: Iterable[tuple[str, Any]],
    target: Path,
    convention: str,
    *,
    unchanged: bool,
) -> None:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Reading", total=model.nbytes)

        def counted() -> Iterator[tuple[str, Any]]:
            progress.update(task, description="Converting" if unchanged else "Quantizing")
            for name, tensor in tensors:
                yield name, tensor
                del tensor  # before the next one is made
                progress.advance(task, model._entries[name].nbytes)
            progress.update(task, description="Writing", total=None)

        encoder = Encoder(convention, partial(saving.is_nvfp4, model))
        saving.write(target, counted(), encoder, None, model, unchanged=unchanged, replace_all=True)


def _print_sizes(model: Checkpoint, target: Path) -> None:
    result = opened(target)
    print(
        f"wrote {printable(target)} as {result.convention}: "
        f"{readable_size(result.nbytes)}, from {readable_size(model.nbytes)}"
    )


def _print_table(report: dict[str, Any]) -> None:
    tensors = report["tensors"]
    numbers = (Column(title, justify="right") for title in ("size", "bits"))
    table = Table(
        Column("tensor", overflow="fold"),
        "scheme",
        "shape",
        *numbers,
        box=None,
        pad_edge=False,
        collapse_padding=True,
    )
    anomalies = list(report["anomalies"])
    for row in tensors:
        name, values = printable(row["name"]), prod(row["shape"])
        bits = f"{8 * row['bytes'] / values:.2f}" if values and row["quantized"] else ""
        shape = " x ".join(map(str, row["shape"]))
        table.add_row(name, row["scheme"], shape, readable_size(row["bytes"]), bits)
        anomalies += [f"{name}: {anomaly}" for anomaly in row["anomalies"]]
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # a pipe gets each tensor on one line
    console.print(table)
    quantized = sum(row["quantized"] for row in tensors)
    stored = f" as {report['convention']}" if quantized else ""
    print(
        f"{len(tensors)} tensors, {readable_size(report['bytes'])}; {quantized} quantized{stored}"
    )
    print(f"{len(anomalies) or 'no'} anomal{'y' if len(anomalies) == 1 else 'ies'}")
    for anomaly in anomalies:
        print(f"  {printable(anomaly)}")
