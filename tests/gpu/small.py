"""Shrinks the GPU benchmark until the stand-in for CuPy can run it."""

from refkernels.bench import contenders, harness, layers
from refkernels.bench.layers import Layer
from refkernels.kernels.registry import ROUTINES

LAYERS = (
    Layer("tiny", 8, 128, rows=(2, 3, 40), tuned_rows=(2,)),
    Layer("floats", 32, 32, rows=(32,), scheme=None, tuned_rows=(32,)),
    Layer("up", 16, 128, rows=(3,), experts=4, top_k=2),
    Layer("down", 16, 160, (3,), "mxfp4", experts=4, top_k=2, has_bias=True, x_by_slot=True),
)


def shrink(monkeypatch):
    for module, values in (
        (layers, {"QUICK": LAYERS}),
        (contenders, {"COPY_BYTES": 64, "CONVERTED": (8, 128)}),
        (harness, {"COLD_BYTES": 1, "LAUNCHES": 1, "_ROUNDS": 1}),
    ):
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    for routine in ROUTINES:
        monkeypatch.setattr(type(routine), "candidates", lambda *_: ())
