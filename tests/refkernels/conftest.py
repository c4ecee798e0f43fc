from dataclasses import replace

import pytest

from layoutalg.quant.placement import cupy_with_gpu, has_gpu
from refkernels import conversion
from refkernels.compile import cache, nvrtc
from refkernels.devices.cuda import device as cuda
from refkernels.devices.emulated import Emulated
from refkernels.dispatch import calls
from refkernels.kernels.steps import Kernel
from tests.refkernels import fake_cupy, fake_libraries
from tests.refkernels.support import Place, needs_nvrtc

EMULATOR = pytest.param("emulator:sm_90", marks=needs_nvrtc)
STAND_IN = pytest.param("stand-in", marks=needs_nvrtc)
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Puts the stand-in in CuPy's place. Binaries are shared, but no test sees another's tuning."""
    fake_libraries.install(monkeypatch)

    def path(kind, key, shared=cache._path):
        return tmp_path / shared(kind, key).name if kind == "tuning" else shared(kind, key)

    monkeypatch.setattr(cache, "_path", path)
    calls.forget_plans()
    conversion.quantizer_kernels.cache_clear()
    conversion.dequantizer_kernel.cache_clear()
    cuda._device.cache_clear()
    fake_cupy.log.clear()
    yield fake_cupy
    calls.forget_plans()


@pytest.fixture(autouse=True)
def _emulate_without_assembling(request, monkeypatch):
    """The emulator reads only PTX, and for the two largest kernels assembling doubles the wait.

    They are still assembled by the slow tests, behind the stand-in, and to count their SASS.
    """

    def ptx(kernel, assembled=Kernel.ptx):
        if kernel.name not in ("few_rows", "many_rows"):
            return assembled.fget(kernel)
        return nvrtc.compile_source(kernel.source, kernel.arch.replace("sm", "compute")).ptx

    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(Kernel, "ptx", property(ptx))


@pytest.fixture
def reports(monkeypatch):
    """The emulator's report of each launch."""
    kept = []
    monkeypatch.setattr(Emulated, "launch", lambda *launch: kept.append(Emulated.run(*launch)))
    return kept


@pytest.fixture
def plant(monkeypatch):
    """`plant(name, old, new)` edits a kernel's source on its way to the emulator."""

    def edit(name, old, new):
        def launch(self, kernel, args):
            if kernel.name == name:
                assert kernel.source.count(old) == 1
                kernel = replace(kernel, source=kernel.source.replace(old, new))
            self.run(kernel, args)

        monkeypatch.setattr(Emulated, "launch", launch)

    return edit


def _place(request):
    if request.param == "stand-in":
        return Place("cuda", request.getfixturevalue("stand_in"))
    if request.param != "cuda":
        return Place(request.param)
    if not has_gpu():
        pytest.skip("there is no GPU")
    cupy = cupy_with_gpu()
    cupy.cuda.set_allocator(None)  # a pool would hide stray accesses from compute-sanitizer
    return Place("cuda", cupy)


@pytest.fixture(params=[EMULATOR, GPU])
def card(request):
    """Where the kernel runs."""
    return _place(request)


@pytest.fixture(params=[STAND_IN, GPU])
def gpu(request):
    """Where CuPy's side of it runs."""
    return _place(request)


@pytest.fixture(params=["cpu", STAND_IN, GPU])
def anywhere(request):
    """Each kind of device. The stand-in hands its launches to the emulator, so it covers both."""
    return _place(request)
