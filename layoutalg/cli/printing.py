"""What the commands print."""

import logging
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from layoutalg.checkpoints import hub
from layoutalg.checkpoints.checkpoint import readable_size
from layoutalg.display import printable


def quiet_if_downloaded(source: str) -> str:
    """The Hub's client logs each retry, and draws its progress bars into a pipe too."""
    if hub.address(source, None) and not os.path.exists(source):
        from huggingface_hub.utils.tqdm import disable_progress_bars

        logging.getLogger("huggingface_hub.file_download").setLevel(logging.ERROR)
        if not sys.stderr.isatty():
            disable_progress_bars()
    return source


def kept(reasons: Mapping[str, str | None]) -> Iterator[str]:
    for reason, names in _by_reason(reasons).items():
        yield f"kept {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {reason}"


def left_behind(reasons: Mapping[str, str]) -> Iterator[str]:
    for reason, names in _by_reason(reasons).items():
        yield f"left behind {', '.join(names)}: {reason}"


def _by_reason(reasons: Mapping[str, str | None]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        if reason:
            names[reason].append(name)
    return names


def _is_decoded(row: dict[str, Any]) -> bool:
    return bool(row["quantized"] and not row["unapplied"])


def table(report: dict[str, Any]) -> None:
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
        bits = f"{8 * row['bytes'] / values:.2f}" if values and _is_decoded(row) else ""
        shape = " x ".join(map(str, row["shape"]))
        rows.add_row(name, row["scheme"], shape, readable_size(row["bytes"]), bits)
        anomalies += [f"{name}: {anomaly}" for anomaly in row["anomalies"]]
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # a pipe gets each tensor on one line
    console.print(rows)
    quantized = sum(map(_is_decoded, tensors))
    stored = f" as {report['convention']}" if quantized else ""
    print(
        f"{len(tensors)} tensors, {readable_size(report['bytes'])}; {quantized} quantized{stored}"
    )
    if others := [row for row in tensors if row["quantized"] and row["unapplied"]]:
        name, scales = others[0]["name"], " and ".join(others[0]["unapplied"])
        example = printable(f"{name} with {scales}")
        print(f"{len(others)} quantized in another format and not decoded, such as {example}")
    print(f"{len(anomalies) or 'no'} anomal{'y' if len(anomalies) == 1 else 'ies'}")
    for anomaly in anomalies:
        print(f"  {printable(anomaly)}")
