"""The CuPy device: on a GPU if there is one, and always through the stand-in."""

import inspect
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import layoutalg as la
import refkernels as rk
from refkernels.codegen.tensor_maps import tensor_map
from refkernels.compile import nvrtc
from refkernels.devices.cuda import cublas, driver
from refkernels.devices.cuda import device as cuda
from refkernels.dispatch import tensors
from tests.refkernels import fake_cupy, fake_libraries
from tests.refkernels.support import F32, ROUTES, integers, needs_nvrtc, normal, reference, weights

X, Q = normal(3, 160), weights(24, 160)


def test_a_tensor_goes_to_the_gpu_and_back(gpu):
    there = Q.to("cuda")
    assert (there.device, there.tile, there.T.shape) == ("cuda", (128, 8), (160, 24))
    assert isinstance(there.packed, gpu.cupy.ndarray)
    assert there.to("cuda").packed is there.packed
    assert np.array_equal(there.to("cpu").dequantize(), Q.dequantize())


@pytest.mark.parametrize("strategy", ROUTES)
def test_a_call_can_be_captured_in_a_graph(gpu, strategy):
    gpu.require(strategy)
    x, q = integers(3, 24, 160)
    operands, out = (gpu.put(x), gpu.put(q.T)), gpu.put(np.zeros((3, 24), F32))
    rk.matmul(*operands, out=out, accumulate=True, strategy=strategy)
    gpu.cupy.cuda.Device().synchronize()
    with gpu.cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(fake_cupy.GLOBAL)  # the mode that PyTorch captures in
        rk.matmul(*operands, out=out, accumulate=True, strategy=strategy)
        graph = stream.end_capture()
        later = [gpu.cupy.empty(2**i, np.uint8) for i in range(8, 16)]  # must not be its scratch
        before = [array.get() for array in later]
        graph.launch()
        graph.launch()
        stream.synchronize()
    assert all(np.array_equal(a.get(), b) for a, b in zip(later, before, strict=True))
    assert np.array_equal(out.get(), 3 * reference(x, q.T))


@needs_nvrtc
def test_the_calls_of_a_graph_share_scratch_and_two_graphs_do_not(stand_in):
    x, q = integers(3, 24, 160)
    xs = [stand_in.asarray(rows) for rows in (x[:1], x, -x)]
    outs, there = [stand_in.empty((a.shape[0], 24), F32) for a in xs], q.to("cuda")

    def calls():
        stand_in.log.clear()
        for rows, out in zip(xs, outs, strict=True):
            rk.linear(rows, there, out=out, strategy="decode_first")
        return [what for what, _ in stand_in.log].count("allocate")

    assert calls() == 6  # the decoded weights, and cuBLAS's workspace
    with stand_in.cuda.Stream() as stream:
        for _ in range(2):
            stream.begin_capture(fake_cupy.GLOBAL)
            assert calls() == 2
            graph = stream.end_capture()
        outs[2][...] = 0
        graph.launch()
    assert np.array_equal(outs[2].get(), -reference(x, q.T))
    assert fake_cupy.state.thread_mode == fake_cupy.GLOBAL


@needs_nvrtc
def test_a_call_only_launches_and_does_so_on_the_current_stream(stand_in):
    x, q, bias = stand_in.asarray(X), Q.to("cuda"), stand_in.asarray(normal(24))
    stand_in.log.clear()
    rk.linear(x, q, bias)
    with stand_in.Stream() as stream:
        y = rk.linear(x, q, bias)
    assert isinstance(y, stand_in.ndarray)
    assert stand_in.log == [
        ("allocate", None),
        ("load", None),
        ("launch", None),
        ("allocate", stream),
        ("launch", stream),
    ]


@needs_nvrtc
def test_the_kernel_is_compiled_for_the_card_at_hand(stand_in):
    stand_in.state.capability = "80"
    x, q = integers(3, 24, 4096)
    y = rk.linear(stand_in.asarray(x), q.to("cuda"), out_dtype=F32)
    assert np.array_equal(y.get(), reference(x, q.T))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, q: rk.linear(x, Q), r"x is on the GPU, but q is on the host.*q\.to\('cuda'\)"),
        (
            lambda x, q: rk.linear(X, q),
            r"q is on the GPU, but x is on the host.*cupy\.asarray\(x\)",
        ),
        (lambda x, q: rk.linear(x, q, normal(24)), "bias is on the host"),
        (lambda x, q: rk.linear(x, q, out=normal(3, 24)), "out is on the host"),
        (lambda x, q: rk.linear(X, Q, device="cuda"), "the device is 'cuda', but x is on the host"),
        (lambda x, q: rk.linear(x, q, device="cpu"), r"x\.get\(\)"),
        (lambda x, q: rk.linear(X, q, device="emulator:sm_90"), r"q\.to\('cpu'\)"),
        (lambda x, q: rk.linear(x, q, out=x[:, :24]), "out shares memory with x"),
        (lambda x, q: q.dequantize(), r"computes on the host.*\.to\('cpu'\)"),
        (lambda x, q: q.to_rows(), "computes on the host"),
        (lambda x, q: q.to("gpu"), "not to 'gpu'"),
        (lambda x, q: la.quantize(x), "quantizes on the host"),
        (lambda x, q: la.QuantizedTensor.from_packed(q.packed, q.scales, 1), "NumPy arrays"),
    ],
)
def test_mixed_devices_are_refused(gpu, call, message):
    with pytest.raises(ValueError, match=message):
        call(gpu.put(X), gpu.put(Q))


def test_another_gpu_and_an_old_one_are_refused(stand_in):
    x, q = stand_in.asarray(X), Q.to("cuda")
    stand_in.state.capability = "70"
    with pytest.raises(rk.MatmulError, match="need sm_75 or later, and this card is sm_70"):
        rk.linear(x, q)
    stand_in.state.device = 1
    with pytest.raises(la.DeviceError, match="x is on GPU 0, and the current GPU is 1"):
        rk.linear(x, q)


@needs_nvrtc
def test_a_warm_call_is_refused_on_another_gpu(stand_in):
    x, q = stand_in.asarray(X), Q.to("cuda")
    rk.linear(x, q)
    with stand_in.cuda.Device(1), pytest.raises(la.DeviceError, match="current GPU is 1"):
        rk.linear(x, q)


@needs_nvrtc
def test_without_cublas_the_plan_says_so(stand_in, monkeypatch):
    monkeypatch.setattr(cublas, "library", lambda: None)
    plan = rk.plan(stand_in.asarray(X.astype(F32)), Q.to("cuda").T)
    assert plan.strategy == "floor"
    assert "decode_first declined: cuBLAS did not load" in str(plan)


@needs_nvrtc
@pytest.mark.parametrize(
    ("version", "supported", "message"),
    [
        ((13, 0), 12080, r"NVRTC 13\.0 is too new .* CUDA 12\.8; .*pip install '\.\[cuda12\]'"),
        ((12, 8), 11040, r"CUDA 11\.4; update the driver"),
        ((12, 9), 12020, None),
        ((12, 8), 13000, None),
    ],
)
def test_an_nvrtc_too_new_for_the_driver_is_refused(
    stand_in, monkeypatch, version, supported, message
):
    monkeypatch.setattr(nvrtc, "version", lambda: version)
    stand_in.state.driver = supported
    with pytest.raises(la.DeviceError, match=message) if message else nullcontext():
        assert np.array_equal(rk.dequantize(Q.to("cuda")).get(), Q.dequantize())


@needs_nvrtc
def test_a_librarys_failure_is_named(stand_in, monkeypatch):
    failed = driver.bindings().CUresult.CUDA_ERROR_INVALID_VALUE, None
    monkeypatch.setattr(driver.bindings(), "cuDriverGetVersion", lambda: failed)
    with pytest.raises(RuntimeError, match="Version failed with status 1, CUDA_ERROR_INVALID_VAL"):
        driver.version()
    with pytest.raises(RuntimeError, match="cublasX failed with status 13, CUBLAS_STATUS_EXEC"):
        cublas._check("cublasX", 13)


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_new_threads_first_work_can_need_a_tensor_map(gpu):
    tiling = rk.ManyRows(rows=16, lines=128)
    gpu.require(tiling)
    x, q = integers(5, 24, 128)
    operands, out = (gpu.put(x), gpu.put(q)), gpu.put(np.zeros((5, 24), F32))
    on_a_new_thread(lambda: rk.linear(*operands, out=out, strategy=tiling))
    assert np.array_equal(out.get(), reference(x, q.T))


@needs_nvrtc
@pytest.mark.parametrize(
    ("supported", "lines", "bit"), [(13010, 2047, 0), (13010, 2049, 1), (13020, 2049, 1)]
)
def test_a_small_tensors_map_is_mended_for_blackwell(stand_in, supported, lines, bit):
    stand_in.state.driver = supported
    boxes = tensor_map("w", la.Layout.row_major((lines, 64)), 1, (8, 64))
    encoded = cuda.current({}).encode(boxes, stand_in.empty((lines, 64), np.uint8))
    assert encoded["opaque"][0, 1] == bit << 21


@needs_nvrtc
@pytest.mark.parametrize(("per_thread", "sets"), [("0", 1), ("1", 3)])
def test_threads_share_counters_only_if_they_share_a_stream(
    stand_in, monkeypatch, per_thread, sets
):
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", per_thread)
    device = cuda.current({})
    assert len({on_a_new_thread(lambda: device.counters(64)).data.ptr for _ in range(3)}) == sets


def test_a_tensor_brings_pytorchs_default_stream_and_touches_no_other_gpu(stand_in, monkeypatch):
    default = SimpleNamespace(cuda_stream=0)
    torch_cuda = SimpleNamespace(
        device=fake_libraries.TorchDevice, current_stream=lambda _: default
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=torch_cuda))
    with tensors.on_stream_of(SimpleNamespace(is_cuda=True, device=SimpleNamespace(index=1))):
        assert (stand_in.cuda.runtime.getDevice(), stand_in.cuda.get_current_stream().ptr) == (1, 1)
    assert stand_in.contexts == {1}


@pytest.mark.parametrize("call", [lambda: Q.to("cuda"), lambda: rk.linear(X, Q, device="cuda")])
def test_a_missing_gpu_or_cupy_is_named(stand_in, monkeypatch, call):
    stand_in.state.available = False
    with pytest.raises(la.DeviceError, match="no CUDA GPU"):
        call()
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(la.DeviceError, match=r"pip install '\.\[cuda\]'"):
        call()


def parameters(function):
    """The positional names in order, and the keyword-only ones. Cython puts them in the doc."""
    try:
        text = str(inspect.signature(function))
    except ValueError:
        text = re.search(r"\(.*\)", function.__doc__)[0]
    text = re.sub(r"\[[^]]*]|\(\)", "", text[1 : text.rindex(")")])
    names = [re.split("[=:]", part)[0].split()[-1] for part in text.split(",") if part.strip()]
    names = [name for name in names if name not in ("self", "cls")]
    cut = names.index("*") if "*" in names else len(names)
    return names[:cut], set(names[cut + 1 :])


def test_the_stand_in_has_cupys_signatures():
    cupy = pytest.importorskip("cupy", reason="CuPy does not exist here")
    compared = []

    def compare(fake, real, path):
        if inspect.isroutine(fake) or (inspect.isclass(fake) and path not in MADE_BY_CUPY):
            (positional, keywords), (real_positional, real_keywords) = map(parameters, (fake, real))
            assert positional == real_positional[: len(positional)], path
            assert keywords <= real_keywords, path
            compared.append(path)
        if inspect.isclass(fake) or path in ("cuda", "cuda.runtime"):
            for name, member in vars(fake).items():
                if not name.startswith("_") or name == "__call__":
                    member = getattr(fake, name) if isinstance(member, classmethod) else member
                    compare(member, getattr(real, name), f"{path}.{name}")

    for name in (
        "ndarray",
        "empty",
        "asarray",
        "asnumpy",
        "RawKernel",
        "RawModule",
        "cuda",
    ):
        compare(getattr(fake_cupy, name), getattr(cupy, name), name)
    assert {"RawModule", "RawKernel.__call__", "cuda.runtime.getDevice", "asarray"} <= {*compared}

    runtime = pytest.importorskip("cupy_backends.cuda.api.runtime")
    assert all(hasattr(runtime, f"cudaDevAttr{key}") for key in fake_cupy.Device().attributes)


MADE_BY_CUPY = ("ndarray", "cuda.Graph", "cuda.MemoryPointer")
"""The stand-in constructs these from host arrays, in a way of its own."""
