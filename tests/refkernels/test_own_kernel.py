import doctest
from pathlib import Path

import numpy as np

import refkernels as rk
from tests.refkernels import fake_cupy


def test_the_manuals_kernel_launches_as_a_plain_raw_kernel(gpu, monkeypatch):
    if gpu.cupy is fake_cupy:  # its RawKernel takes PTX, so compile as CuPy's does
        load = fake_cupy.RawKernel
        monkeypatch.setattr(
            fake_cupy,
            "RawKernel",
            lambda code, name: load(rk.emulator.RawKernel(code, name).ptx, name),
        )
    text = (Path(__file__).parents[2] / "docs" / "your-own-kernel.md").read_text("utf-8")
    first, launch = text.split("## Launching it yourself")
    examples = doctest.DocTestParser().get_examples(first.replace("\n```", "\n\n```"))
    names = {}
    exec("".join(example.source for example in examples if not example.exc_msg), names)
    exec(launch.split("```python")[1].split("```")[0], names)
    assert np.allclose(names["there"][-1].get(), names["y"], atol=1e-5)
