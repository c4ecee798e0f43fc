"""What the pictures say is what the layouts and the tensors hold."""

import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings

import layoutalg as la
import refkernels as rk
from layoutalg import viz
from layoutalg.quant.tensor import interleave_lines
from layoutalg.strategies import layouts, quantized_tensors
from layoutalg.viz import colours

W = np.random.default_rng(0).standard_normal((20, 200))
Q = la.quantize(W, pad=True).to_tile_order()
TILED = la.assemble([[(2, 48), (4, 3)], [(4, 12), (3, 1)]])
ODD = ["<script>alert(1)</script>", 'a"b&\x1b']
SCHEMES = ["nvfp4", "mxfp4", "int4", "int8", "int4-tensor"]


def texts(picture, size=None):
    """In the order drawn. Parsing also shows that it is well-formed."""
    groups = ElementTree.fromstring(getattr(picture, "svg", picture)).findall(".//{*}g/{*}g")
    return [t.text or "" for g in groups if size in (None, g.get("font-size")) for t in g]


def said(picture):
    return " ".join(texts(picture))


def test_a_small_layout_shows_every_offset_and_its_tiles():
    assert texts(TILED._repr_svg_(), "11") == [str(n) for n in TILED.offsets().flat]
    heavy = re.search(r'stroke-width="2.2" d="(.*?)"', viz.grid(TILED).svg)[1]
    assert heavy.count("M") == (2 + 1) + (4 + 1)


@given(layouts())
def test_any_layout_shows_its_own_offsets(layout):
    shown = [int(text) for text in texts(viz.grid(layout), "11")]
    assert shown[0] == layout.offsets().flat[0]
    assert {*shown} <= {*layout.offsets().flat}


@pytest.mark.parametrize(
    "layout",
    [
        la.assemble([]),
        la.Layout.row_major((0, 4)),
        la.assemble([[(10**30, -(10**30))], [(10**30, 1)]]),
        la.Layout.row_major((2,) * 40),
        la.Swizzled(la.Layout.row_major((4096, 64)), la.atoms.SWIZZLE_128B, value_bits=16),
    ],
    ids=["no dims", "empty", "vast", "many dims", "swizzled"],
)
def test_odd_layouts_display_themselves(layout):
    assert "A layout of shape" in said(layout._repr_svg_())
    assert len(layout._repr_svg_()) < 100_000


def test_a_large_layout_shows_runs_and_sums_up_the_rest():
    layout = la.tile_order.rows_read(14336, 4096, (128, 8), 4)
    picture = viz.grid(layout)
    assert texts(picture, "11") == [str(n) for n in layout[:16, :384:32].offsets().flat]
    assert "512 × 112 tiles of 8 × 128" in said(picture)


def test_an_address_has_one_colour_in_both_statements():
    fills = re.findall(
        r'<path fill="#\w+" d="(.*?)"', viz.side_by_side(TILED[:4, :3], TILED[:4, :3].T).svg
    )
    assert [boxes.count("M") for boxes in fills] == [2] * 12


def test_two_orders_of_a_wide_matrix_show_the_same_corner():
    q = la.quantize(np.resize(W, (16, 512)))
    assert said(viz.side_by_side(q.layout, q.to_tile_order().layout)).count("16 × 256 of") == 2


def test_a_chain_of_swizzles_is_drawn():
    once = la.Swizzled(la.Layout.row_major((32, 64)), la.atoms.SWIZZLE_128B, value_bits=16)
    twice = la.Swizzled(once, la.Swizzle(1, 5, 4, unit_bits=8), value_bits=16)
    assert f">{twice.offset(5, 0)}<" in viz.grid(twice).svg
    threads = la.Layout([[(32, 64)], [(8, 1)]])
    assert "2 stages in turn" in viz.banks(twice, threads, value_bits=16).svg


def test_a_tile_shows_its_codes_in_memory_order_beside_their_scales():
    cells = texts(viz.tile(Q, at=(9, 3)), "11")
    words = [text for text in cells if re.fullmatch("[0-9a-f]{8}", text)]
    assert "".join(words) == "".join(f"{code:x}" for code in Q.codes()[8:16, :128].flat)
    scales = [float(text[2:]) for text in cells if text.startswith("×")]
    assert scales == la.codecs.decode_e4m3(Q.scales[8:16, :8]).ravel().tolist()


def test_a_tile_outlines_the_value_and_tells_of_tensor_scales_that_differ():
    outlines = [
        re.findall(r'"2.2" d="M([\d.]+) ([\d.]+)', viz.tile(Q, at).svg)
        for at in (None, (8, 0), (9, 33))
    ]
    assert not outlines[0]
    assert np.diff(np.float64(outlines[1] + outlines[2]), axis=0).tolist() == [[13, 5 * 19]]
    joined = la.concatenate([la.quantize(np.full((1, 16), 2688.0 * t)) for t in (1, 9)])
    assert "own tensor scale, 1 to 9," in said(viz.tile(joined))


def test_a_tile_of_interleaved_lines_shows_each_blocks_scale():
    q = interleave_lines(Q)
    picture = viz.tile(q, at=(3, 40))
    assert picture.title.endswith("16 k × 16 lines, with its scales reordered")
    scales = [float(text[2:]) for text in texts(picture, "11") if text.startswith("×")]
    assert scales == [Q.locate(line, 40).scale for line in range(16)]


def test_pictures_fit_a_notebooks_output_at_their_full_size():
    square, large = la.Layout.row_major((32, 32)), la.tile_order.rows_read(4096, 4096, (128, 8), 4)
    for picture in [
        viz.grid(large),
        viz.grid(square),
        viz.side_by_side(Q.layout, Q.to_rows().layout),
        viz.side_by_side(square, square.T),
        viz.side_by_side(large, large.T),
        viz.banks(square, square, value_bits=32, access_bytes=4),
        viz.tile(Q, (9, 130)),
        viz.value(Q, 9, 130, original=W),
        viz.error_map(W, Q),
        viz.fragment(la.atoms.MMA_M16N8K64_A),
    ]:
        assert float(ElementTree.fromstring(picture.svg).get("viewBox").split()[2]) <= 830, picture
    vast = viz.grid(la.assemble([[(2, 10**200)], [(2, 1)]]))
    assert int(ElementTree.fromstring(vast.svg).get("width")) == 830


def test_a_count_agrees_with_its_noun():
    assert viz.tile(Q.to_tile_order((64, 1))).title.endswith("64 k × 1 line")
    assert "by 1 thread with" in viz.fragment(la.Layout.row_major((1, 4)), (2, 2)).title


def test_a_sample_does_not_fall_in_step_with_interleaved_lines():
    w = np.ones((4096, 1024), np.float16)
    w[1::4] = 0
    shares = [float(t[:-1]) for t in texts(viz.code_use(la.quantize(w)), "10") if t != "0.0%"]
    assert shares == pytest.approx([25, 75], abs=0.5)


def test_a_block_that_ends_in_padding_still_has_its_scale():
    cells = texts(viz.tile(la.quantize(W[:3, :40], "mxfp4", pad=True)))
    assert sum(text.startswith("×") for text in cells) == 6


@settings(max_examples=25)
@given(quantized_tensors())
def test_any_tensor_displays_itself(q):
    assert "nvfp4" in said(q._repr_svg_())
    assert "nvfp4" in said(q.T._repr_svg_())


def test_one_value_from_its_bits_to_its_number():
    q = la.QuantizedTensor.from_packed(
        np.full((1, 8), 0xD0, "u1"), np.uint8([[0x44]]), 8, divides=True
    )
    picture = viz.value(q, 0, 5, original=np.full((1, 16), -1.2))
    assert texts(picture, "13") == ["1", "10", "1", "0", "1000", "100"]
    assert texts(picture, "15") == ["-3", "3", "8", "-1.125", "-1.2"]
    assert texts(picture, "17") == ["×", "÷", "=", "≈"]
    assert "word 0: byte 2, its high nibble" in said(picture)


def test_a_fragment_names_each_elements_thread():
    labels = texts(viz.fragment(la.atoms.MMA_M16N8K16_A, thread=5), "11")
    assert labels[:5] == ["T0 v0–1", "T1 v0–1", "T2 v0–1", "T3 v0–1", "T0 v4–5"]
    assert labels[-4:] == ["T5 v0–1", "T5 v4–5", "T5 v2–3", "T5 v6–7"]
    assert "the first 32 × 24" in said(viz.fragment(la.atoms.wgmma_accumulator(256)))
    for name in la.atoms.__all__:
        if isinstance(atom := getattr(la.atoms, name), la.Layout):
            assert "held by" in said(viz.fragment(atom))


def test_banks_with_and_without_a_swizzle():
    tile = la.Layout.row_major((32, 64))
    both = said(viz.banks(tile, tile[:, :8], value_bits=16))
    assert "No swizzle: 28 conflicts" in both
    assert "Swizzle(3, 4, 3) on bytes: 0 conflicts" in both
    weak = la.Swizzled(tile, la.atoms.SWIZZLE_32B, value_bits=16)
    assert ": 12 conflicts" in said(viz.banks(weak, tile[:, :8], value_bits=16))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("shape", [(200,), (2, 10, 200), (200, 20)])
def test_every_scheme_and_shape_agrees_with_the_error_report(scheme, shape):
    w = W.ravel()[: np.prod(shape)].reshape(shape)
    q = la.quantize(w, scheme, axis=shape.index(200), pad=True)
    report = la.error_report(w, q)
    assert f"relative error {report.relative_error:.4f}" in viz.error_map(w, q).title
    most = f"{max(report.code_counts) / w.size:.1%}"
    assert most in texts(viz.code_use(q))
    assert most in texts(report._repr_svg_())
    last = tuple(extent - 1 for extent in shape)
    assert f"{q.dequantize()[last]:.6g}" in texts(viz.value(q, *last, original=w))
    assert scheme in viz.tile(q, last).title


def test_the_original_may_be_a_torch_parameter():
    torch = pytest.importorskip("torch")
    w = torch.nn.Parameter(torch.tensor(W, dtype=torch.bfloat16))
    q = la.quantize(w, pad=True)
    assert f"{la.error_report(w, q).relative_error:.4f}" in viz.error_map(w, q).title
    assert f"{w[3, 4].item():.6g}" in texts(viz.value(q, 3, 4, original=w))
    assert "quantized here from bfloat16" in repr(viz.explore(w))


def test_a_real_matrix_draws_small():
    w = np.broadcast_to(np.random.default_rng(0).standard_normal(14336, np.float32), (4096, 14336))
    q = la.concatenate([la.quantize(w[:512])] * 8).to_tile_order()
    for picture in (viz.tile(q), viz.grid(q.layout), viz.error_map(w, q), viz.code_use(q)):
        assert len(picture.svg.encode()) < 60_000
        assert "4,096 × 14,336" in said(picture)
    assert "sample" in said(viz.code_use(q))


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text.append(data)


def test_names_appear_as_text(tmp_path):
    for picture in (viz.grid(TILED, ODD), viz.side_by_side(TILED, TILED, (ODD, ODD))):
        assert "<script" not in picture.svg
        assert all(name in said(picture) for name in (ODD[0], r'a"b&\x1b'))
    la.save(tmp_path, dict.fromkeys(ODD, Q) | {f"h.{i}.w": W for i in range(3)}, "layoutalg")
    table = Parsed(la.load(tmp_path)._repr_html_())
    assert "script" not in table.tags
    assert {ODD[0], r'a"b&\x1b', "h.*.w", "nvfp4", "20 × 200", "3"} <= {*table.text}


def test_a_plan_displays_all_that_it_prints():
    plan = rk.plan(
        rk.placeholder((64, 256), "f2"), rk.placeholder((8, 256), "nvfp4").T, device="A100"
    )
    assert "".join("".join(Parsed(plan._repr_html_()).text).split()) == "".join(repr(plan).split())


def test_a_picture_is_saved_whole_and_needs_nothing_else(tmp_path):
    viz.tile(Q).save(tmp_path / "a.svg")
    saved = (tmp_path / "a.svg").read_text("utf-8")
    assert saved == Q._repr_svg_()
    assert not re.search("href|url|@import|<script|<style", saved)


def test_the_readmes_picture_is_current():
    q = la.quantize(np.random.default_rng(0).standard_normal((192, 576))).to_tile_order()
    assert (Path(__file__).parents[3] / "docs" / "tile.svg").read_text("utf-8") == viz.tile(
        q, rows=8
    ).svg


def luminance(colour):
    """As the Web Content Accessibility Guidelines define it."""
    parts = np.array(list(bytes.fromhex(colour[1:]))) / 255
    linear = np.where(parts <= 0.04045, parts / 12.92, ((parts + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


def test_text_stands_out_on_every_fill_and_the_ramp_needs_no_hue():
    pictures = viz.grid(TILED), viz.tile(Q)
    fills = {fill for p in pictures for fill in re.findall(r'<path fill="(#\w+)"', p.svg)}
    for fill in {*fills, *colours.GROUPS, *colours.LANES} - {colours.BLUE}:
        assert (luminance(fill) + 0.05) / (luminance(colours.INK) + 0.05) > 4.5
    assert (np.diff([luminance(colours.ramp(i / 12)) for i in range(13)]) < 0).all()


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: viz.grid(Q), "must be a plain Layout"),
        (lambda: viz.grid(TILED, ["k"]), "takes 2 axis names"),
        (lambda: viz.tile(W), "expected a QuantizedTensor"),
        (lambda: viz.tile(Q, (20, 0)), "outside dim 0"),
        (lambda: viz.tile(Q, rows=1000), "from 1 to 64"),
        (lambda: viz.value(Q, 0, 0, original=W.T), "the original must be floats of shape"),
        (lambda: viz.error_map(W.T, Q), "the original must be floats of shape"),
        (lambda: viz.fragment(TILED), "give the shape"),
        (lambda: viz.fragment(TILED, (4, 4)), "not elements of a matrix"),
        (lambda: viz.fragment(la.Layout.row_major((512, 512)), (512, 512)), "at most 65536"),
        (lambda: viz.grid(TILED).save("a.png"), r"saved as \.svg"),
    ],
)
def test_mistakes_are_named(draw, cause):
    with pytest.raises(ValueError, match=cause):
        draw()
