"""The `refkernels` command."""

from pathlib import Path
from typing import Annotated

import typer

from layoutalg.cli.terminal import one_line_errors
from layoutalg.quant.placement import has_gpu
from refkernels import demo as demonstration
from refkernels.bench import algebra as algebra_bench
from refkernels.bench import checkpoints as checkpoints_bench
from refkernels.bench import cpu_products, gpu, static
from refkernels.compile.nvrtc import can_compile
from refkernels.errors import CompileError

app = typer.Typer(
    help="NVFP4 matmul kernels, generated from layouts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_Dtype = Annotated[
    str | None, typer.Option(help="float32, bfloat16, float16, or auto for the config's.")
]
_Device = Annotated[
    str | None, typer.Option(help="cpu or cuda. By default a GPU, if there is one.")
]
_Activations = Annotated[
    str | None, typer.Option(help="int8 rounds each layer's input to 8 bits, for speed on a CPU.")
]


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
    with one_line_errors(CompileError):
        demonstration.run(model, layer, rows)


@app.command()
def generate(
    model: Annotated[str, typer.Argument(help="A model's folder, or its Hugging Face id.")],
    prompt: Annotated[str, typer.Argument(help="What to ask, or the text to continue.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="The answer's greatest length.")] = 128,
    dtype: _Dtype = "auto",
    device: _Device = None,
    activations: _Activations = None,
) -> None:
    """Stream a model's answer, with its weights left packed. It needs the torch extra."""
    with one_line_errors(CompileError, ImportError):
        from refkernels.nn import generation

        generation.run(model, prompt, max_tokens, device, dtype=dtype, activations=activations)


@app.command()
def compare(
    model: Annotated[str, typer.Argument(help="The quantized model's folder, or its id.")],
    original: Annotated[str, typer.Argument(help="The model of floats that it was made from.")],
    text: Annotated[Path, typer.Option(help="A UTF-8 text that GPTQ has not seen.")],
    tokens: Annotated[int, typer.Option(min=2, help="How many of its tokens to use.")] = 4096,
    dtype: _Dtype = "float32",
    device: _Device = None,
    activations: _Activations = None,
) -> None:
    """Show what quantizing cost a language model, and in which layers. It needs the torch extra."""
    with one_line_errors(CompileError, ImportError):
        from refkernels.nn import comparison

        comparison.run(model, original, text, tokens, device, dtype, activations)


@app.command()
def bench(
    gpu_only: Annotated[
        bool, typer.Option("--gpu", help="Time the GPU alone, and fail if there is none.")
    ] = False,
    cpu_only: Annotated[
        bool, typer.Option("--cpu", help="Time only the products on the CPU.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="On a GPU, leave out most layers of real models.")
    ] = False,
    tune: Annotated[
        bool, typer.Option("--tune", help="Also time every candidate of ours, at 8192.")
    ] = False,
    layer: Annotated[
        str, typer.Option(help="On a GPU, only the layers whose name holds this, such as Qwen.")
    ] = "",
    strategy: Annotated[
        list[str] | None,
        typer.Option(help="Also time this strategy wherever it serves. It may be repeated."),
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(min=1, help="Stop timing the GPU after this long.")
    ] = None,
    algebra: Annotated[
        bool, typer.Option("--algebra", help="Time the layout algebra instead.")
    ] = False,
    checkpoints: Annotated[
        bool,
        typer.Option(
            "--checkpoints", help="Time the quantizers and 4 GB checkpoints instead. Needs Linux."
        ),
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(help="Time this whole model on the CPU instead."),
    ] = None,
    gguf: Annotated[
        Path | None, typer.Option(help="With --model, also time this file with llama-bench.")
    ] = None,
    json: Annotated[Path | None, typer.Option(help="Write the GPU's timings to this file.")] = None,
    plot: Annotated[
        Path | None,
        typer.Option(help="Draw the timings, or with no GPU the fill, in this .png or .svg file."),
    ] = None,
) -> None:
    """Time the kernels beside their peers. With no GPU, count their work instead."""
    with one_line_errors(CompileError, ImportError):
        if cpu_only:
            cpu_products.report()
            return
        if model:
            from refkernels.bench.model import report  # which needs Unix

            report(model, gguf)
            return
        if algebra:
            algebra_bench.report()
            return
        if checkpoints:
            checkpoints_bench.report_sizes()
            checkpoints_bench.report_methods()
            return
        if gpu_only or has_gpu():
            gpu.report(
                quick=quick,
                tune=tune,
                only=layer,
                strategies=strategy or (),
                seconds=seconds,
                json_path=json,
                plot_path=plot,
            )
            if gpu_only:
                return
        elif can_compile():
            static.report(plot_path=plot)
            if json:
                print("There are no timings to write, so --json is ignored.")
        else:
            print("There is no GPU and no NVRTC here, so the kernels are left out.")
        cpu_products.report()
