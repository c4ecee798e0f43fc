"""The explorer, in headless Chromium with a real pointer. Its addresses must be the layouts'."""

import os
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import layoutalg as la
from layoutalg import viz
from layoutalg.cli import app

W = np.random.default_rng(0).standard_normal((40, 600)).astype(np.float32)
Q = la.quantize(W, pad=True)
ODD = '</script><script>window.sprung=1</script><!-- a"b'


@pytest.fixture(scope="module")
def browser():
    path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if path is None:
        assert not os.environ.get("REQUIRE_BROWSER"), "Chromium is not installed"
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def visit(browser):
    page, trouble = browser.new_page(viewport={"width": 1240, "height": 1400}), []
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request))

    def visit(path):
        page.goto(path.as_uri())
        return page

    yield visit
    page.close()
    assert not trouble


def explore(*arguments):
    return CliRunner().invoke(app, ["explore", *map(str, arguments)], catch_exceptions=False)


def shown(page):
    fields = page.eval_on_selector_all(
        "[data-field]", "all => all.map(e => [e.dataset.field, e.textContent])"
    )
    return {
        name: text if name in ("at", "statement") else text.replace(",", "")
        for name, text in fields
    }


def assert_shows(page, q, at, words):
    found, place, offset = shown(page), q.locate(*at), q.layout.offset(*at)
    assert found["at"] == str(list(at))
    assert [int(found[name]) for name in ("offset", "word", "byte", "scale-index", "lane")] == [
        offset, place.word, place.byte, place.scale_index, place.word // words % 32,
    ]  # fmt: skip
    assert found["nibble"] == ("low", "high")[place.nibble]
    assert float(found["value"]) == pytest.approx(place.value, rel=1e-4)


def test_pointing_at_values_and_at_memory_in_every_order(visit, tmp_path):
    viz.explore(W, at=(17, 300)).save(tmp_path / "a.html")
    page, random = visit(tmp_path / "a.html"), np.random.default_rng(1)
    assert_shows(page, Q.to_tile_order(), (17, 300), 4)
    for tile, words in [
        ((128, 8), 8),
        ((64, 1), 1),
        ((32, 4), 2),
        ((256, 4), 4),
        ((16, 16), 4),
        (None, 4),
    ]:
        q = Q.to_tile_order(tile) if tile else Q
        page.select_option(
            "[name=tile]", label=f"{tile[0]} k × {tile[1]} lines" if tile else "none: rows order"
        )
        page.select_option("[name=words]", label=f"{4 * words} bytes")
        first, second = (tuple(at) for at in random.integers((16, 256), (32, 512), (2, 2)).tolist())
        page.hover(f'.matrix [data-at="{first[0]},{first[1]}"]')
        assert_shows(page, q, first, words)
        page.hover(f'.memory [data-offset="{q.layout.offset(*second)}"]')
        assert_shows(page, q, second, words)
        if tile:
            lines, k = q.layout.shape
            dims = la.tile_order.kernel_values_read(k, lines, tile, words).dims
            named = zip(("line", "block", "place"), dims, strict=True)
            assert shown(page)["statement"] == "".join(
                n + "".join(map(str, dim)) for n, dim in named
            )


def test_padding_and_the_arrow_keys(visit, tmp_path):
    q = la.quantize(W[:3, :40], "mxfp4", pad=True).to_tile_order((96, 2))
    viz.explore(q.T).save(tmp_path / "a.html")
    page = visit(tmp_path / "a.html")
    page.click('.matrix [data-at="1,38"]')
    for key in ("ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    assert_shows(page, q, (2, 39), 4)
    page.hover(f'.memory [data-offset="{q.layout.offset(1, 50)}"]')
    assert (shown(page)["at"], page.text_content(".product")) == ("[1, 50]", "padding")


def test_a_checkpoints_tensor_and_its_name_as_text(visit, tmp_path):
    stack = la.quantize(W.reshape(2, 20, 600), pad=True)
    la.save(tmp_path / "model", {ODD: stack, "norm": W[0]}, "layoutalg")
    assert (
        explore(tmp_path / "model", ODD, "--at", "1,19,599", "-o", tmp_path / "a.html").exit_code
        == 0
    )
    page = visit(tmp_path / "a.html")
    assert_shows(page, stack, (1, 19, 599), 4)
    page.select_option("[name=tile]", index=0)
    assert_shows(page, stack.to_tile_order(), (1, 19, 599), 4)
    assert page.text_content("h3").startswith(ODD)
    assert page.title().startswith(ODD)
    assert page.evaluate("window.sprung") is None


def test_the_widgets_controls_are_its_attributes():
    widget = viz.explore(Q.to_tile_order((64, 8)))
    assert (widget.tile, widget.words_per_load) == ((64, 8), 4)
    widget.set_state({"tile": [128, 8], "words_per_load": 8})  # as the browser sends them
    assert widget.statement == la.tile_order.kernel_values_read(640, 40, (128, 8), 8)
    widget.tile = 48, 3
    assert (48, 3) in [order["tile"] for order in widget.scene["orders"]]
    with pytest.raises(la.LayoutError, match="not a multiple of the 16-value block"):
        widget.tile = 24, 3
    assert "application/vnd.jupyter.widget-view+json" in widget._repr_mimebundle_()[0]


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
        (["--overwrite", "--at", "99,0"], "outside dim 0"),
        (["--overwrite", "m.safetensors", "up"], "did you mean 'up.weight'"),
        (["--overwrite", "m.safetensors", "bytes"], "4-bit codes"),
    ]:
        result = explore(*arguments)
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
        assert cause in result.stderr
    assert (tmp_path / "explorer.html").read_bytes() == written
    assert "up.weight" in explore("m.safetensors", "--overwrite").stdout
