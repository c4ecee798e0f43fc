"""The `layoutalg` command, and what it shares with `refkernels`'."""

from layoutalg.cli.commands import app

__all__ = ["app"]
