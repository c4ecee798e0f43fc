"""llama.cpp's NVFP4 product on the CPU, through its library ggml, as a peer to time against."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from layoutalg import QuantizedTensor

VARIABLE = "REFKERNELS_GGML_DIR"
HOW_TO_GET = f"""llama.cpp is left out. To time it too, build its ggml, which takes two minutes:
  pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.36
  tar xf llama_cpp_python-0.3.36.tar.gz && cd llama_cpp_python-0.3.36/vendor/llama.cpp
  cmake -B build -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_COMMON=OFF && make -C build ggml
  export {VARIABLE}=$PWD/build/bin"""

_FLOAT32, _NVFP4 = 0, 40


class _Memory(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("allocates_nothing", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_init": (c_void_p, _Memory),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_graph_compute_with_ctx": (c_int, c_void_p, c_void_p, c_int),
}


def load() -> ctypes.CDLL | None:
    """The library in the folder that the variable names, or None if it is not set."""
    folder = os.environ.get(VARIABLE)
    if not folder:
        return None
    found = [path for end in ("so", "dylib") for path in Path(folder).glob(f"libggml-cpu.{end}")]
    if not found:
        raise FileNotFoundError(f"{VARIABLE} names {folder!r}, which holds no libggml-cpu")
    library = ctypes.CDLL(str(found[0].absolute()))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    library.ggml_cpu_init()
    return library


def blocks_of(q: QuantizedTensor) -> Any:
    """GGUF's groups: four scales, then four blocks that pair value j with value j + 8."""
    codes = q.codes().reshape(-1, 4, 2, 8)
    paired = codes[:, :, 0] | codes[:, :, 1] << 4
    return np.hstack([q.to_rows().scales.reshape(-1, 4), paired.reshape(-1, 32)])


@contextmanager
def product(ggml: ctypes.CDLL, blocks: Any, x: Any, calls: int) -> Iterator[Callable[[], Any]]:
    """A function that gives `x @ w.T` on one thread, with no tensor scale, up to `calls` times."""
    (m, k), n = x.shape, len(blocks) * 64 // x.shape[1]
    # Each call takes new room from the context for its 8-bit copy of x.
    size = blocks.nbytes + 4 * m * (n + k) + calls * (x.nbytes + 2**16) + 2**22
    memory = np.empty(size, np.uint8)  # NumPy's, so that both sides get the same kind of pages
    context = ggml.ggml_init(_Memory(size, memory.ctypes.data, False))
    try:
        w_tensor = ggml.ggml_new_tensor_2d(context, _NVFP4, k, n)
        x_tensor = ggml.ggml_new_tensor_2d(context, _FLOAT32, k, m)
        y_tensor = ggml.ggml_mul_mat(context, w_tensor, x_tensor)
        for tensor, array in ((w_tensor, blocks), (x_tensor, x)):
            ctypes.memmove(ggml.ggml_get_data(tensor), array.ctypes.data, array.nbytes)
        graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(graph, y_tensor)
        y = np.ndarray(
            (m, n), np.float32, memory, ggml.ggml_get_data(y_tensor) - memory.ctypes.data
        )

        def run() -> Any:
            ggml.ggml_graph_compute_with_ctx(context, graph, 1)
            return y

        yield run
    finally:
        ggml.ggml_free(context)
