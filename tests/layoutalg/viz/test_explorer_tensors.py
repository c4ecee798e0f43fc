"""What the explorer shows of whole layers, stacks and checkpoints, as a page and as a widget."""

import doctest

import numpy as np
import pytest
from typer.testing import CliRunner

import layoutalg as la
from layoutalg import viz
from layoutalg.cli import app
from layoutalg.quant.tensor import interleave_lines
from layoutalg.viz.explorer import page
from tests.layoutalg.checkpoints.files import Weight, f32, write, write_gguf
from tests.layoutalg.viz.lab import ROOT

W = np.random.default_rng(0).standard_normal((40, 600)).astype(np.float32)
Q = la.quantize(W, pad=True)
STACK = la.quantize(W.reshape(2, 20, 600), pad=True)
ODD = '</script><script>window.sprung=1</script><!-- a"b'


def explore(*arguments):
    return CliRunner().invoke(app, ["explore", *map(str, arguments)], catch_exceptions=False)


def test_a_page_holds_a_whole_layer(user, tmp_path):
    random = np.random.default_rng(2)
    codes = np.frombuffer(random.bytes(4096 * 7168), np.uint8).reshape(4096, -1)
    q = la.QuantizedTensor.from_packed(codes, codes[:, :896] % 0x7F, 1e-3).to_tile_order()
    viz.explore(q).save(tmp_path / "a.html")
    user.open(tmp_path / "a.html", "#4095,14335")
    user.assert_shows(q, (4095, 14335))
    assert user.text(".note") == ""
    for i, at in enumerate(map(tuple, random.integers(0, q.shape, (8, 2)).tolist())):
        if i % 2:
            user.enter("weight", f"{at[0]} {at[1]}")
        else:
            user.enter("byte", f"{q.locate(*at).byte:,}")
            user.press(*["Shift+ArrowRight"] * (at[1] % 2))
        user.assert_shows(q, at)


def test_past_its_size_a_page_says_what_it_holds(user, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_WEIGHTS", 16 * 8192)
    monkeypatch.setattr(page, "MOST_ORIGINALS", 16 * 8192)
    q = la.quantize(w := np.resize(W, (2, 40, 8192)), "int4")
    viz.explore(q, at=(1, 20, 5000), original=w).save(tmp_path / "a.html")
    user.open(tmp_path / "a.html")
    user.assert_shows(q, (1, 20, 5000))
    assert "weights [1, 16, 0] to [1, 31, 8191], and the addresses" in user.text(".note")
    user.enter("expert", 0)
    found = user.fields()
    assert (found["at"], found["byte"]) == ("[0, 20, 5000]", str(q.locate(0, 20, 5000).byte))
    assert (found["value"], found["product"]) == ("–", "not in this page")
    assert found["original"] == "not loaded"
    assert "run(512, 16)" in found["statement"]  # int4's blocks have 32


def test_a_transposed_tensor_with_padding(user, tmp_path):
    q = la.quantize(W[:3, :40], "mxfp4", pad=True).to_tile_order((96, 2))
    widget = viz.explore(q.T, at=(39, 2), original=W[:3, :40].T)
    assert widget.at == (39, 2)
    widget.save(tmp_path / "a.html")
    user.open(tmp_path / "a.html")
    user.assert_shows(q, (2, 39))
    assert float(user.fields()["original"]) == pytest.approx(W[2, 39], rel=1e-4)
    user.page.mouse.move(*user.in_memory(q.layout.offset(1, 50)))
    assert user.text(".at") == "padding pointed atno weight"


@pytest.mark.parametrize("scheme", ["mxfp4", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_a_stack_of_experts_in_every_order(user, tmp_path, scheme):
    rows = la.stack([la.quantize(w, scheme, pad=True) for w in W.reshape(4, 10, 600)])
    stored = interleave_lines(rows)
    viz.explore(stored).save(tmp_path / "a.html")
    user.open(tmp_path / "a.html")
    assert user.page.input_value("[name=tile]") == "stored"
    user.page.fill("[name=expert]", "2")
    user.press("Tab")
    user.page.keyboard.type("9, 130\n")
    user.assert_shows(stored, (2, 9, 130))
    for spelled, q in [
        ("none", rows),
        ("128x8", rows.to_tile_order()),
        ("32x4", rows.to_tile_order((32, 4))),
        ("stored", stored),
    ]:
        user.page.select_option("[name=tile]", spelled)
        user.enter("byte", q.locate(3, 7, 590).byte)
        user.assert_shows(q, (3, 7, 590))
        user.page.mouse.move(*user.in_matrix(2, 599))
        user.assert_shows(q, (3, 2, 599))
        user.page.mouse.move(0, 0)
    user.page.fill("[name=expert]", "4")
    user.press("Tab")
    assert user.text(".status") == "An expert is from 0 to 3."
    assert user.page.input_value("[name=expert]") == "3"


def test_the_plain_command_shows_the_readmes_matrix(user, tmp_path):
    names = {}
    for example in doctest.DocTestParser().get_examples((ROOT / "README.md").read_text("utf-8")):
        if "q" not in names and not example.exc_msg:
            exec(example.source, names)
    for options, q in [([], names["q"]), (["--tile", "none"], names["q"].to_rows())]:
        assert explore(*options, "-o", tmp_path / "a.html", "--overwrite").exit_code == 0
        user.open(tmp_path / "a.html", "#9,130")
        user.assert_shows(q, (9, 130))
    w = eval(user.text("h3").split(":")[0])  # the title says how to make the matrix
    assert (la.quantize(w).codes() == q.codes()).all()


def test_a_checkpoints_stack_and_its_name_as_text(user, tmp_path):
    la.save(tmp_path / "model", {ODD: STACK, "norm": W[0]}, "layoutalg")
    la.save(tmp_path / "floats", {ODD: W.reshape(2, 20, 600)}, "layoutalg")
    options = ["--at", "1,19,599", "--original", tmp_path / "floats", "-o", tmp_path / "a.html"]
    assert explore(tmp_path / "model", ODD, *options).exit_code == 0
    user.open(tmp_path / "a.html")
    user.assert_shows(STACK, (1, 19, 599))
    assert float(user.fields()["original"]) == pytest.approx(W[-1, -1], rel=1e-4)
    user.choose("tile", "128 k × 8 lines")
    user.enter("expert", 0)
    user.assert_shows(STACK.to_tile_order(), (0, 19, 599))
    assert user.text("h3").startswith(ODD)
    assert user.page.title().startswith(ODD)
    assert user.page.evaluate("window.sprung") is None


def in_columns(path, w):
    parts = {"": w.packed.swapaxes(1, 2), "_weight_scale": w.scales.swapaxes(1, 2)}
    tensors = {f"mlp.experts.down_proj{end}": part for end, part in parts.items()}
    return write(path, tensors | {"mlp.experts.down_proj_weight_scale_2": f32(0.3)})


def high_nibble_first(path, w):
    packed, scales = w.packed >> 4 | w.packed << 4, w.swizzled().reshape(256, -1)
    tensors = {"a.weight": packed, "a.weight_scale": scales, "a.comfy_quant": np.uint8([1])}
    return write(path, w.modelopt("a") | tensors)


def interleaved(path, w):
    return write_gguf(path.with_suffix(".gguf"), {"a.weight": (w.ggml(4), "NVFP4")})


@pytest.mark.parametrize(
    ("written", "shape"),
    [(in_columns, (3, 24, 64)), (high_nibble_first, (130, 96)), (interleaved, (2, 5, 192))],
)
def test_the_files_own_order(user, tmp_path, written, shape):
    w = Weight(*shape)
    path = written(tmp_path / "m.safetensors", w)
    model, raw = la.load(path), path.read_bytes()
    widget = viz.explore(model, tile="file")
    scales = model._entries[widget.name].parts[written is not interleaved].array()
    widget.save(tmp_path / "a.html")
    user.open(tmp_path / "a.html")
    for at in [*np.random.default_rng(3).integers(0, shape, (3, len(shape))), np.array(shape) - 1]:
        user.enter("weight", at.tolist())
        found, place = user.fields(), model[widget.name].locate(*at)
        assert found["at"] == str(at.tolist())
        assert raw[int(found["file-byte"])] >> 4 * (found["nibble"] == "high") & 15 == place.code
        assert scales.tobytes()[int(found["scale-index"])] == w.bytes[(*at[:-1], at[-1] // 16)]
        assert float(found["value"]) == pytest.approx(place.value, rel=1e-4)
    user.enter("weight", "0, 0")
    user.enter("byte", found["file-byte"])
    assert user.fields()["file-byte"] == found["file-byte"]
    start = int(found["file-byte"]) - int(found["byte"])
    first_label = user.text(".memory .label:nth-last-child(2)").split()[0]
    assert int(first_label) == start + user.drawn("memory")["first"] / 2
    if written is interleaved:
        user.enter("byte", start + 37)
        assert user.text(".at") == "selected scale bytefor [0, 0, 80]"
        scale_colour = dict(user.colours("memory")[1])["scale byte"]
        assert user.colour_at(*user.in_memory(2 * 38)) == scale_colour


def test_the_files_order_of_a_weight_whose_blocks_run_down_its_columns(user, tmp_path):
    q = la.quantize(W[:32, :96], "mxfp4", axis=0)
    la.save(tmp_path / "m", {"c_fc.weight": q}, "compressed-tensors", config={"model_type": "gpt2"})
    viz.explore(tmp_path / "m", tile="file", at=(21, 75)).save(tmp_path / "a.html")
    user.open(tmp_path / "a.html")
    found, raw = user.fields(), (tmp_path / "m" / "model.safetensors").read_bytes()
    assert (found["at"], found["offset"]) == ("[75, 21]", str(21 * 96 + 75))
    assert raw[int(found["file-byte"])] >> 4 == q.locate(21, 75).code


def test_the_widgets_controls_are_its_attributes():
    widget = viz.explore(Q.to_tile_order((64, 8)))
    assert (widget.tile, widget.words_per_load, widget.at) == ((64, 8), 4, (0, 0))
    widget.set_state({"tile": [128, 8], "words_per_load": 8})  # as the browser sends them
    assert widget.statement == la.tile_order.kernel_values_read(640, 40, (128, 8), 8)
    widget.tile, widget.at = (48, 3), (39, 599)
    assert (48, 3) in [order["key"] for order in widget.scene["orders"]]
    assert "application/vnd.jupyter.widget-view+json" in widget._repr_mimebundle_()[0]
    for name, value, cause in [
        ("tile", (24, 3), "not a multiple of the 16-value block"),
        ("tile", "file", "only a checkpoint's 4-bit tensor"),
        ("at", (40, 0), "outside dim 0"),
    ]:
        with pytest.raises(ValueError, match=cause):
            setattr(widget, name, value)
    assert (widget.tile, widget.point) == ((48, 3), [39, 599])
    with pytest.raises(ValueError, match=r"original must be floats of shape \(40, 600\)"):
        viz.explore(Q, original=W.T)


def test_a_mistake_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    la.save(
        "m.safetensors", {"up.weight": Q, "bytes": la.quantize(W, "int8", pad=True)}, "layoutalg"
    )
    assert explore("--tile", "64x8").stdout.startswith("wrote explorer.html")
    written = (tmp_path / "explorer.html").read_bytes()
    for arguments, cause in [
        ([], "pass --overwrite"),
        (["-o", "m.safetensors", "--overwrite"], "an .html file"),
        (["--overwrite", "--tile", "24x8"], "not a multiple of the 16-value block"),
        (["--overwrite", "--tile", "big"], "numbers such as 128x8"),
        (["--overwrite", "--tile", "99999999999984x9999"], "offsets up to 2^53"),
        (["--overwrite", "--words", "3"], "one of (1, 2, 4, 8)"),
        (["--overwrite", "--at", "192,0"], "outside dim 0"),
        (["--overwrite", "m.safetensors", "up"], "did you mean 'up.weight'"),
        (["--overwrite", "m.safetensors", "bytes"], "4-bit codes"),
    ]:
        result = explore(*arguments)
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
        assert cause in result.stderr
    assert (tmp_path / "explorer.html").read_bytes() == written
    assert "up.weight" in explore("m.safetensors", "--overwrite").stdout
