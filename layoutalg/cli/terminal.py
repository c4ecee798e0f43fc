"""The parts that commands share: the --from option, and errors as one line of plain text."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from layoutalg.checkpoints import conventions
from layoutalg.display import printable

From = Annotated[
    str | None,
    typer.Option(
        "--from",
        help=f"One of {', '.join(conventions.list_readable())}. Only if the files cannot tell.",
    ),
]


@contextmanager
def one_line_errors(*also: type[Exception]) -> Iterator[None]:
    """A user's mistake ends the command with one line. A warning is one line too."""

    def say(kind: str, message: object) -> None:
        typer.echo(f"{kind}: {printable(' '.join(str(message).split()))}", err=True)

    expected: tuple[type[Exception], ...] = (ValueError, OSError, *also)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say("warning", message)
        try:
            yield
        except BrokenPipeError:  # as in `| head`, which typer ends quietly
            raise
        except expected as error:
            say("error", error)
            raise typer.Exit(1) from None
