"""`RawModule`: template kernels, and kernels that share their variables."""

import numpy as np
import pytest

from refkernels.emulator import PtxError, RawModule
from refkernels.errors import CompileError
from tests.refkernels.emulator.running import assembled
from tests.refkernels.support import needs_nvrtc

CODE = """
__device__ int total, *where = &total;
namespace my {
template <class T, int N> __global__ void scale(T* x, T by) { x[threadIdx.x] *= N * by; }
}
__global__ void add(int n) { atomicAdd(where, n); }
extern "C" __global__ void get(long long unused, float* out) { *out = *where; }
"""
NAMES = ("my::scale<float, 2>", "my::scale<double, 3>", "add")


@needs_nvrtc
def test_name_expressions_and_shared_variables():
    module = RawModule(code=CODE, name_expressions=NAMES)
    for name, dtype, factor in zip(NAMES, (np.float32, np.float64), (8, 12), strict=False):
        module.get_function(name)((1,), (3,), (x := np.arange(3, dtype=dtype), dtype(4)))
        assert x.tolist() == [0, factor, 2 * factor]
    module.get_global("where")
    module.get_function("add")((1,), (5,), (2,))
    module.get_function("get")((1,), (1,), (0, out := np.zeros(1, np.float32)))
    assert out[0] == module.get_global("total").view(np.int32)[0] == 10

    with pytest.raises(PtxError, match=r"argument 0 of my::scale<float, 2> is `float\*`"):
        module.get_function(NAMES[0])((1,), (1,), (np.zeros(1), np.float32(1)))
    with pytest.raises(PtxError, match=r"argument 1 of get is `float\*`"):
        module.get_function("get")((1,), (1,), (0, np.zeros(1)))
    with pytest.raises(PtxError, match=r"no kernel called my::scale<int, 1>.*name_expressions"):
        module.get_function("my::scale<int, 1>")
    with pytest.raises(CompileError, match="missing"):
        RawModule(code=CODE, name_expressions=["missing<int>"]).compile()


@needs_nvrtc
def test_a_kernel_in_a_namespace_leaves_the_others_their_checks():
    kernel = 'extern "C" __global__ void'
    module = RawModule(code=f"{kernel} a(int* x) {{}} namespace n {{ {kernel} b() {{}} }}")
    assert module.get_function("b")((1,), (1,), ()).blocks == 1
    with pytest.raises(PtxError, match=r"argument 0 of a is `int\*`"):
        module.get_function("a")((1,), (1,), (np.zeros(1),))


def test_a_file_of_ptx(tmp_path):
    (path := tmp_path / "k.ptx").write_text(assembled("st.global.u32 [out], t;"))
    RawModule(path=path).get_function("k")((1,), (3,), (out := np.zeros(3, np.int32),))
    assert out.tolist() == [0, 1, 2]
    path.write_bytes(b"\x7fELF\0\1")
    with pytest.raises(PtxError, match="only PTX"):
        RawModule(path=path).get_function("k")


def test_what_a_module_refuses():
    with pytest.raises(TypeError, match="exactly one"):
        RawModule()
    with pytest.raises(CompileError, match="name_expressions must be strings in a tuple"):
        RawModule(code=CODE, name_expressions="add")
