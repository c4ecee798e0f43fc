"""The `layoutalg` command, and the parts that `refkernels`' command shares."""

from layoutalg.cli.commands import app

__all__ = ["app"]
