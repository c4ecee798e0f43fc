"""The output of the commands."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from layoutalg.checkpoints.files import hub
from layoutalg.checkpoints.files.stored import sort_by_reason
from layoutalg.display import printable


def quiet_if_downloaded(source: str) -> str:
    """The Hub's client logs each retry, and draws its progress bars into a pipe too."""
    if hub.parse_address(source, None) and not os.path.exists(source):
        from huggingface_hub.utils.tqdm import disable_progress_bars

        logging.getLogger("huggingface_hub.file_download").setLevel(logging.ERROR)
        if not sys.stderr.isatty():
            disable_progress_bars()
    return source


def list_kept(reasons: Mapping[str, str]) -> Iterator[str]:
    for reason, (first, *rest) in sort_by_reason(reasons):
        yield f"kept {first} and {len(rest)} more: {reason}" if rest else f"kept {first}: {reason}"


def print_table(report: dict[str, Any]) -> None:
    tensors = report["tensors"]
    numbers = (Column(title, justify="right") for title in ("size", "bits"))
    rows = Table(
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
        rows.add_row(name, row["scheme"], shape, decimal(row["bytes"]), bits)
        anomalies += [f"{name}: {anomaly}" for anomaly in row["anomalies"]]
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # a pipe gets each tensor on one line
    console.print(rows)
    quantized = sum(row["quantized"] for row in tensors)
    stored = f" as {report['convention']}" if report["convention"] else ""
    print(f"{len(tensors)} tensors, {decimal(report['bytes'])}; {quantized} quantized{stored}")
    print(f"{len(anomalies) or 'no'} anomal{'y' if len(anomalies) == 1 else 'ies'}")
    for anomaly in anomalies:
        print(f"  {printable(anomaly)}")
