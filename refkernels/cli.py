"""The `refkernels` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from layoutalg.quant.placement import has_gpu
from refkernels import demo as demonstration
from refkernels.bench import algebra as algebra_bench
from refkernels.bench import cpu, gpu, static
from refkernels.compiler import can_compile
from refkernels.errors import CompileError

app = typer.Typer(
    help="NVFP4 matmul kernels, generated from layouts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, CompileError) as error:
        line = " ".join(str(error).split())
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
        typer.echo(f"error: {shown}", err=True)
        raise typer.Exit(1) from None


@app.command()
def demo(
    model: Annotated[
        str | None,
        typer.Argument(help="A Hugging Face model id, a safetensors file, or a folder of them."),
    ] = None,
    layer: Annotated[
        str | None, typer.Option(help="The tensor's name. By default, the largest linear layer.")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, max=1024, help="Rows of activations.")] = 8,
) -> None:
    """Quantize a weight, pack it in tile order, multiply by it and check the result."""
    with _one_line_errors():
        demonstration.run(model, layer, rows)


@app.command()
def bench(
    splits: Annotated[
        bool, typer.Option("--splits", help="On a GPU, also time every split of k.")
    ] = False,
    algebra: Annotated[
        bool,
        typer.Option("--algebra", help="Time the layout algebra beside tensor-layouts instead."),
    ] = False,
) -> None:
    """Time the quantizer, and the kernel beside cuBLAS. With no GPU, count the kernel's work."""
    with _one_line_errors():
        if algebra:
            algebra_bench.report()
            return
        cpu.report()
        if has_gpu():
            gpu.report(splits=splits)
        elif can_compile():
            static.report()
        else:
            print("There is no GPU and no NVRTC here, so the kernel is left out.")
