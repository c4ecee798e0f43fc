import refkernels as rk
from refkernels.compiler import compile_source


def compiled(body, parameters="int* out", attributes="", before="", arch="sm_90"):
    """The kernel's body starts on line 3 of kernel.cu."""
    head = f'{before} extern "C" __global__ void {attributes} k({parameters}) {{'
    return compile_source(f"{head}\nconst int t = threadIdx.x;\n{body}\n}}", arch).ptx


def launch(body, *args, grid=1, block=64, shared_mem=0, **source):
    return rk.emulator.run(compiled(body, **source), (grid,), (block,), args, shared_mem)
