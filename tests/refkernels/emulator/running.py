import os
import tempfile
from unittest import mock

import refkernels as rk
from refkernels.compile.nvrtc import compile_source


def compiled(body, parameters="int* out", attributes="", before="", arch="sm_90"):
    """The kernel's body starts on line 3 of kernel.cu."""
    head = f'{before} extern "C" __global__ void {attributes} k({parameters}) {{'
    return compile_source(f"{head}\nconst int t = threadIdx.x;\n{body}\n}}", arch).ptx


def launch(body, *args, grid=1, block=64, shared_mem=0, **source):
    return rk.emulator.run(compiled(body, **source), (grid,), (block,), args, shared_mem)


def compiled_by_triton(function, signature, constants, aligned, arch, warps, stages):
    import triton

    signature |= dict.fromkeys(constants, "constexpr")
    attributes = {(i,): [["tt.divisibility", 16]] for i in aligned}
    with tempfile.TemporaryDirectory() as own, mock.patch.dict(os.environ, TRITON_CACHE_DIR=own):
        return triton.compile(
            triton.compiler.ASTSource(function, signature, constants, attributes),
            target=triton.backends.compiler.GPUTarget("cuda", arch, 32),
            options={"num_warps": warps, "num_stages": stages},
        )
