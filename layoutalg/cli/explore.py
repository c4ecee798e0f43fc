"""`layoutalg explore`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from layoutalg.checkpoints.read.checkpoint import load
from layoutalg.cli.terminal import From, one_line_errors
from layoutalg.display import printable


def explore(
    source: Annotated[
        str | None, typer.Argument(help="A checkpoint. By default, the README's random matrix.")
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
            help="k x lines, such as 128x8; 'none' for rows order; or 'file' for the order of the "
            "checkpoint's file. By default, the order in which it is loaded."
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
    from layoutalg.viz.explorer.page import write_page
    from layoutalg.viz.explorer.source import Source

    with one_line_errors():
        output = output.expanduser()
        if output.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"the output is an .html file, and not {output.name!r}")
        if output.exists() and not overwrite:
            raise ValueError(f"{str(output)!r} exists; pass --overwrite to replace it")
        given = Source(load(source, convention) if source else None, original)
        scene = given.open_first(tensor or "")
        is_named = tile in ("none", "file", "stored")
        order = tile if is_named else _parse_numbers(tile, "--tile", "128x8, or none or file")
        point = scene.find_point(_parse_numbers(at, "--at", "40,300"))
        note = write_page(output, scene, point, scene.choose_order(order), words)
        print(f"wrote {printable(output)}: {scene.title}", *filter(None, [note]), sep="\n")


def _parse_numbers(text: str | None, option: str, example: str) -> list[int] | None:
    if text is not None and not re.fullmatch(r"[(\[]?\d+([x×, ]+\d+)*[)\]]?", text):
        raise ValueError(f"{option} takes numbers such as {example}, not {text!r}")
    return None if text is None else [int(number) for number in re.findall(r"\d+", text)]
