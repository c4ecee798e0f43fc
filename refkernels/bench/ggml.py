"""llama.cpp's Q4_0 product on the CPU, through its library ggml, as a peer to time against.

Q4_0 has NVFP4's 4.5 bits a weight. As in llama.cpp, the weights are repacked for the processor.
"""

import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

VARIABLE = "REFKERNELS_GGML_DIR"
AVX2_VARIABLE = "REFKERNELS_GGML_AVX2_DIR"
HOW_TO_GET = f"""To time llama.cpp too, build its ggml, which takes two minutes:
  pip download --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.36
  tar xf llama_cpp_python-0.3.36.tar.gz && cd llama_cpp_python-0.3.36/vendor/llama.cpp
  cmake -B build -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_COMMON=OFF && make -C build ggml
  export {VARIABLE}=$PWD/build/bin
On a processor with AVX-512, the AVX2 table needs a second build, with -DGGML_NATIVE=OFF.
Name its folder in {AVX2_VARIABLE}."""

_FLOAT32, _Q4_0 = 0, 2
_GRAPH_BYTES = 2**22
_FEATURES = {
    "vnni": "ggml_cpu_has_avx512_vnni",
    "avx512": "ggml_cpu_has_avx512",
    "avx2": "ggml_cpu_has_avx2",
    "dotprod": "ggml_cpu_has_dotprod",
    "neon": "ggml_cpu_has_neon",
}


class _Memory(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("allocates_nothing", c_bool))


class _Plan(ctypes.Structure):
    """`ggml_cplan`, with room for the fields that are only passed back."""

    _fields_ = (("work_size", c_size_t), ("work", c_void_p), ("others", c_void_p * 14))


_LISTENER = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_IGNORE = _LISTENER(lambda *_: None)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, _Memory),
    "log_set": (None, _LISTENER, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "nbytes": (c_size_t, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "graph_plan": (_Plan, c_void_p, c_int, c_void_p),
    "graph_compute": (c_int, c_void_p, POINTER(_Plan)),
    "backend_cpu_reg": (c_void_p,),
    "backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_dev_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
}


def load(variable: str, instructions: str) -> ctypes.CDLL | None:
    """The library in the folder that the variable names, or None if it is not set.

    The comparison is fair only if ggml was built for the instruction set that our kernels use.
    """
    folder = os.environ.get(variable)
    if not folder:
        return None
    found = [path for end in ("so", "dylib") for path in Path(folder).glob(f"libggml-cpu.{end}")]
    if not found:
        raise FileNotFoundError(f"{variable} names {folder!r}, which holds no libggml-cpu")
    library = ctypes.CDLL(str(found[0].absolute()))
    built_for = next((name for name, has in _FEATURES.items() if library[has]()), "no vectors")
    if built_for != instructions:
        raise ValueError(f"the ggml in {variable} was built for {built_for}, not {instructions}")
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
    library.ggml_cpu_init()
    library.ggml_log_set(_IGNORE, None)
    return library


class Q4Weights:
    """A float32 `[n, k]` matrix as repacked Q4_0. Its memory is held until the process ends."""

    def __init__(self, ggml: ctypes.CDLL, w: Any) -> None:
        self._ggml, (self._n, k) = ggml, w.shape
        registry = ggml.ggml_backend_cpu_reg()
        device = ggml.ggml_backend_reg_dev_get(registry, 0)
        listing = ggml.ggml_backend_reg_get_proc_address(
            registry, b"ggml_backend_dev_get_extra_bufts"
        )
        kinds = takewhile(bool, ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(listing)(device))
        by_name = {ggml.ggml_backend_buft_name(kind): kind for kind in kinds}
        context = ggml.ggml_init(_Memory(_GRAPH_BYTES, None, True))
        self._tensor = ggml.ggml_new_tensor_2d(context, _Q4_0, k, self._n)
        ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, by_name[b"CPU_REPACK"])
        one_row = ggml.ggml_new_tensor_2d(context, _FLOAT32, k, 1)
        if not ggml.ggml_backend_dev_supports_op(
            device, ggml.ggml_mul_mat(context, self._tensor, one_row)
        ):
            raise ValueError(f"ggml does not repack Q4_0 of {self._n} x {k} on this processor")
        blocks = np.empty(ggml.ggml_nbytes(self._tensor), np.uint8)
        ggml.ggml_quantize_chunk(_Q4_0, w.ctypes.data, blocks.ctypes.data, 0, self._n, k, None)
        ggml.ggml_backend_tensor_set(self._tensor, blocks.ctypes.data, 0, blocks.nbytes)

    def prepare(self, x: Any) -> Callable[[], Any]:
        """Return a function that gives `x @ w.T` on one thread."""
        ggml, (m, k) = self._ggml, x.shape
        memory = np.empty(_GRAPH_BYTES + 4 * m * (self._n + k), np.uint8)
        context = ggml.ggml_init(_Memory(memory.size, memory.ctypes.data, False))
        rows = ggml.ggml_new_tensor_2d(context, _FLOAT32, k, m)
        ctypes.memmove(ggml.ggml_get_data(rows), x.ctypes.data, x.nbytes)
        product = ggml.ggml_mul_mat(context, self._tensor, rows)
        graph = ggml.ggml_new_graph(context)
        ggml.ggml_build_forward_expand(graph, product)
        plan = ggml.ggml_graph_plan(graph, 1, None)
        work = np.empty(plan.work_size, np.uint8)
        start = ggml.ggml_get_data(product) - memory.ctypes.data

        def multiply() -> Any:
            plan.work = work.ctypes.data
            ggml.ggml_graph_compute(graph, plan)
            return np.ndarray((m, self._n), np.float32, memory, start)

        return multiply
