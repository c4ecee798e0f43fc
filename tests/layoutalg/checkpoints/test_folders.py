"""Whatever a model's folder holds, the commands account for all of it."""

import json
import re
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import layoutalg as la
from tests.layoutalg.checkpoints.files import (
    E4M3,
    NORM,
    Weight,
    contents,
    f32,
    floats,
    run,
    succeed,
    write,
    write_shards,
)

CT = "compressed-tensors"
NV, MX, STACK = Weight(4, 32), Weight(4, 64, block=32), Weight(2, 4, 32)
FP8 = {"weight": np.ones((4, 32), E4M3), "weight_scale": f32(2), "input_scale": f32(3)}
LAYERS = {
    None: [({"weight": floats(4, 32)}, None)],
    "modelopt": [
        (NV.modelopt("", 2), NV.values(2)),
        (NV.modelopt("") | {"input_scale": f32(4)}, NV.values(0.3)),
        (STACK.modelopt("", 2), STACK.values(2)),
    ],
    CT: [
        (NV.compressed("", 2), NV.values(over=2)),
        (NV.compressed("") | {"input_global_scale": f32([4])}, NV.values(over=3.3)),
        ({"weight_packed": MX.packed, "weight_scale": MX.bytes}, MX.values()),
    ],
    "torchao": [({"_weight_qdata": NV.packed, "_weight_scale": NV.scales}, NV.values())],
    "quark": [({"weight": MX.packed, "weight_scale": MX.bytes}, MX.values())],
    "deepseek": [({"weight": MX.packed.view("i1"), "scale": MX.scales}, MX.values())],
    "mlx": [({"weight": NV.packed.view("<u4"), "scales": NV.bytes}, NV.values())],
}
"""By convention, the tensors of a module and the values of its quantized weight."""
OTHERS = [({"weight": floats(4, 24)}, None), ({"experts.up": floats(2, 4, 32)}, None)]
STRAYS = [
    *("tokenizer.json", "LICENSE", "modeling_x.py", "code.py", "README.md", "vocabulary.ipynb"),
    *(".gitattributes", "pytorch_model.bin", "broken.safetensors", "docs/é [1].md", "a/b/c.txt"),
]
MINE = ["vocabulary.ipynb", "LICENSE", "notes.txt", "modeling_x.py"]


class Model(NamedTuple):
    convention: str | None
    tensors: dict
    values: dict
    config: dict
    shards: int
    strays: list[str]
    unlisted: list[str]

    def written(self, folder):
        items = list(self.tensors.items())
        if self.shards == 1:
            write(folder / "model.safetensors", self.tensors)
        else:
            write_shards(folder, *(dict(items[i :: self.shards]) for i in range(self.shards)))
        (folder / "config.json").write_text(json.dumps(self.config))
        for name in self.strays:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("{}")
        for name in self.unlisted:
            write(folder / f"{name}.safetensors", {name: NORM})
        return folder


@st.composite
def models(draw):
    convention = draw(st.sampled_from(list(LAYERS)))
    own = LAYERS[convention]
    others = own + OTHERS + [(FP8, None)] * (convention in ("modelopt", CT))
    layers = [draw(st.sampled_from(own)), *draw(st.lists(st.sampled_from(others), max_size=3))]
    tensors, values = {"norm": NORM, "lm_head.bias": NORM}, {}
    for i, (parts, exact) in enumerate(layers):
        tensors |= {f"h.{i}.{name.lstrip('.')}": array for name, array in parts.items()}
        values |= {} if exact is None else {f"h.{i}.weight": exact}
    config = {"model_type": "llama", "auto_map": {"AutoModel": "code.Model"}}
    if convention and draw(st.booleans()):
        cache = draw(st.sampled_from([None, {"num_bits": 8, "type": "float"}]))
        stated = {"quant_method": convention, "ignore": ["lm_head"], "kv_cache_scheme": cache}
        config["quantization_config"] = stated
    strays, unlisted = (
        st.lists(st.sampled_from(s), unique=True) for s in (STRAYS, ["mtp", "norm"])
    )
    shards = draw(st.integers(1, 3))
    return Model(convention, tensors, values, config, shards, draw(strays), draw(unlisted))


def assert_holds(folder, model, said):
    """Each tensor has its values, or the command has said what became of it."""
    found = la.load(folder)
    for name, exact in model.values.items():
        np.testing.assert_allclose(found[name].dequantize(), exact, rtol=6e-7)
    for name, array in model.tensors.items():
        module, _, last = name.rpartition(".")
        if last.startswith("input"):
            other = f"{module}.input_scale" in found, f"{module}.input_global_scale" in found
            assert name in found or (any(other) and "renamed" in said)
        elif f"{module}.weight" in model.values:
            continue
        elif name in found and isinstance(found[name], la.QuantizedTensor):
            assert la.error_report(array, found[name]).relative_error < 0.15
        else:
            assert found.stored(name).tobytes() == array.tobytes()


@settings(max_examples=settings().max_examples // 4, deadline=None)
@given(models(), st.sampled_from(["modelopt", CT, "layoutalg"]), st.booleans())
def test_nothing_is_lost(model, convention, is_over_a_model):
    with TemporaryDirectory() as scratch, warnings.catch_warnings(action="default"):
        source, target, back = (Path(scratch, name) for name in ("source", "target", "back"))
        before = contents(model.written(source))
        if is_over_a_model:
            write_shards(target, {"old": NORM}, {"older": NORM})
            for name in MINE:
                (target / name).write_text("mine")
        earlier = contents(target)
        command = "convert" if model.convention else "quantize"
        result = run(command, source, target, "--to", convention, "--overwrite")
        assert contents(source) == before
        if result.exit_code:
            assert re.search(
                "3-D nvfp4, and comp|mxfp4, and modelopt|way of .modeling_x", result.stderr
            )
            assert contents(target) == earlier
            return

        after = contents(target)
        assert all(after[name] == b"mine" for name in MINE if is_over_a_model)
        assert "old" not in la.load(target)
        assert_holds(target, model, result.output)
        for name, content in before.items():
            if content and not name.startswith(("model.", "model-", "config.json")):
                assert after.get(name) == content or name in result.stdout
        stated = model.config.get("quantization_config")
        rest = {"quantization_config": None}
        assert la.load(target).config | rest == model.config | rest

        if model.convention in ("modelopt", CT):
            said = succeed("convert", target, back, "--to", model.convention).output
            assert_holds(back, model, said)
            assert {*la.load(back)} == {*la.load(source)}
            again = la.load(back).config["quantization_config"]
            if stated and convention in (model.convention, "layoutalg"):
                assert again == stated
            elif stated:
                assert bool(again.get("kv_cache_scheme")) == bool(stated["kv_cache_scheme"])
                assert "lm_head" in again["ignore"]
