"""The explorer's page under the pointer, the keyboard and a finger, in windows of several sizes."""

import numpy as np
import pytest

import layoutalg as la
from layoutalg import viz

W = np.random.default_rng(0).standard_normal((40, 600)).astype(np.float32)
Q = la.quantize(W, pad=True).to_tile_order()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("explorer") / "a.html"
    viz.explore(W, at=(17, 300)).save(path)
    return path


def test_pointing_at_weights_and_at_memory_in_every_order(user, file):
    user.open(file)
    user.assert_shows(Q, (17, 300))
    assert float(user.fields()["original"]) == pytest.approx(W[17, 300], rel=1e-4)
    for tile, words in [((128, 8), 8), ((64, 1), 1), ((32, 4), 2), ((16, 16), 4), (None, 4)]:
        q = Q.to_tile_order(tile) if tile else Q.to_rows()
        user.page.select_option("[name=tile]", f"{tile[0]}x{tile[1]}" if tile else "none")
        user.choose("words", f"{4 * words} bytes")
        user.page.mouse.move(*user.in_matrix(29, 371))
        user.assert_shows(q, (29, 371), words)
        user.page.mouse.move(*user.in_memory(q.layout.offset(17, 291)))
        user.assert_shows(q, (17, 291), words)
        if tile:
            dims = la.tile_order.kernel_values_read(*q.layout.shape[::-1], tile, words).dims
            named = zip(("line", "block", "place"), dims, strict=True)
            assert user.fields()["statement"] == "".join(n + "".join(map(str, d)) for n, d in named)


def test_the_view_follows_the_keys(user, file):
    user.open(file, "#15,255")
    user.page.mouse.click(*user.in_matrix(15, 255))
    for keys, at in [
        (["ArrowDown", "ArrowRight"], (16, 256)),
        (["Shift+ArrowLeft", "PageDown"], (32, 240)),
        (["Home", "PageUp"], (16, 0)),
        (["End"], (16, 599)),
        (["Control+End", "ArrowDown"], (39, 599)),
    ]:
        user.press(*keys)
        user.assert_shows(Q, at)
    user.assert_in_view("matrix")
    assert user.text(".status") == "This is the edge of the matrix."
    user.wait_until("location.hash.startsWith('#39,599&')")


def test_memory_takes_the_keys_and_shows_both_weights_of_a_byte(user, file):
    user.open(file, "#0,0")
    user.page.mouse.click(*user.in_memory(2 * 63))
    user.assert_shows(Q, (0, 126))
    user.press("ArrowRight")
    user.assert_shows(Q, (1, 0))
    found = user.fields()
    assert (found["byte"], found["high"][:21]) == ("64", "high nibble: [1, 1] =")
    assert float(found["high"].split("= ")[1]) == pytest.approx(Q.locate(1, 1).value, rel=1e-4)
    assert found["low"] == f"low nibble: [1, 0] = {found['value']}"
    assert user.page.get_attribute(".memory .rules", "d").count("M") == 64
    user.press("Shift+ArrowRight", "PageDown")
    user.assert_shows(Q, (1, 257))
    user.press("Control+End")
    assert user.text(".at") == "selected paddingno weight"


def test_a_selection_outlasts_the_pointer_and_the_controls(user, file):
    user.open(file)
    user.page.mouse.click(*user.in_matrix(20, 310))
    user.page.mouse.move(*user.in_matrix(16, 270))
    assert user.text(".at") == "weight pointed at[16, 270]"
    user.page.hover("[name=tile]")
    assert user.text(".at") == "selected weight[20, 310]"
    user.choose("tile", "64 k × 8 lines")
    user.assert_shows(Q.to_tile_order((64, 8)), (20, 310))


def test_going_to_a_weight_a_byte_or_a_part_of_the_overview(user, file):
    user.open(file, "#40,0")
    assert user.text(".status") == "A weight is from 0, 0 to 39, 599."
    user.enter("weight", "[33, 515]")
    user.assert_shows(Q, (33, 515))
    user.enter("byte", hex(Q.locate(2, 140).byte))
    user.assert_shows(Q, (2, 140))
    user.enter("byte", "1e3")
    assert user.text(".status") == "This tensor's bytes are 0 to 12799."
    box = user.box("canvas")
    user.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] * 30.5 / 40)
    line, k = map(int, user.fields()["at"].strip("[]").split(", "))
    assert (line, abs(k - 304) < 2) == (30, True)

    starts = np.arange(0, 600, 16)
    error, norm = (np.add.reduceat(x * x, starts, 1) for x in (Q.dequantize() - W, W))
    assert float(user.fields()["most"]) == pytest.approx(np.sqrt(error / norm).max(), rel=1e-4)
    user.choose("measure", "scale")
    assert float(user.fields()["most"]) == pytest.approx(abs(W).max() / 6, rel=1e-4)
    user.page.evaluate("location.hash = '#5,6'")
    user.wait_for(".at", "[5, 6]")


def test_every_colour_is_in_the_legend(user, file):
    user.open(file, "#0,599")
    for colouring, count in [("tile", 4), ("lane", 32), ("code", 16)]:
        user.choose("colour", colouring)
        used, key = user.colours("memory")
        assert set(used) <= {fill for _, fill in key}
        assert (len(key), key[-1][0]) == (count + 1, "padding")
    code = Q.locate(3, 590).code
    assert key[code][0] == f"{code:x} = {la.codecs.decode_e2m1(code):g}"
    assert user.colour_at(*user.in_matrix(3, 590)) == key[code][1]
    assert user.colour_at(*user.in_memory(Q.layout.offset(3, 630))) == key[-1][1]

    user.choose("colour", "lane")
    lanes = dict(user.colours("matrix")[1])
    assert len(set(lanes.values())) == 33
    assert user.colour_at(*user.in_matrix(5, 590)) == lanes[str(Q.locate(5, 590).word // 4 % 32)]

    user.choose("colour", "tile")
    user.choose("tile", "64 k × 1 line")
    assert len(user.colours("matrix")[0]) == 4
    user.choose("tile", "none: rows order")
    assert len(user.colours("matrix")[0]) == 1
    assert "has no tiles" in user.text(".key")


def test_a_reload_and_a_link_give_the_same_view(user, file):
    def view():
        choices = user.page.eval_on_selector_all("select", "all => all.map((e) => e.value)")
        return user.fields() | {"choices": choices}

    user.open(file)
    for name, label in [("tile", "256 k × 4 lines"), ("words", "8 bytes"), ("colour", "lane")]:
        user.choose(name, label)
    user.choose("measure", "scale")
    padding = Q.to_tile_order((256, 4)).layout.offset(17, 700)
    user.enter("byte", padding // 2)
    link = f"#17,300&tile=256x4&words=2&colour=lane&measure=scale&offset={padding}"
    user.wait_until("(link) => location.hash === link", link)
    before = view()
    user.page.reload()
    assert view() == before
    user.open(file, link)
    assert view() == before
    user.open(file, "#tile=<b>7x7&1,%202")
    user.assert_shows(Q, (1, 2))
    assert user.text(".status") == "This page has no tile <b>7x7."


def test_a_page_that_is_written_again_opens_at_its_own_weight(user, tmp_path):
    for at in [(1, 2), (30, 500), (30, 500)]:
        viz.explore(Q, at=at).save(tmp_path / "a.html")
        if at == (1, 2):
            user.open(tmp_path / "a.html")
        else:
            user.page.reload()
        user.assert_shows(Q, at)
        user.enter("weight", "7, 8")
        user.wait_until("location.hash.startsWith('#7,8&')")


@pytest.mark.parametrize("width", [375, pytest.param(700, marks=pytest.mark.slow)])
def test_a_narrow_touch_screen(user, file, width):
    user.open(file, "#31,599", (width, 667))
    assert user.page.evaluate("scrollY") == 0
    user.choose("colour", "lane")
    user.enter("weight", "31, 599")
    user.assert_in_view("matrix")
    assert user.page.evaluate(
        """() => [...document.querySelectorAll("main *:not(option)")].filter((e) => {
            const isText = [...e.childNodes].some((node) => node.nodeType === Node.TEXT_NODE);
            const isCut = e.matches(".readout *") && e.scrollWidth > e.clientWidth + 1;
            const isSmall = isText && parseFloat(getComputedStyle(e).fontSize) < 12;
            return isCut || isSmall || e.getBoundingClientRect().right > innerWidth;
        }).map((e) => e.outerHTML)"""
    ) == []  # fmt: skip
    user.tap(*user.in_matrix(28, 590))
    assert user.text(".at") == "selected weight[28, 590]"
    before = user.page.evaluate("scrollY")
    user.page.eval_on_selector(
        "[name=tile]", "e => (e.selectedIndex = 2, e.dispatchEvent(new Event('change')))"
    )
    user.assert_shows(Q.to_tile_order((64, 8)), (28, 590))
    assert user.page.evaluate("scrollY") == before > 0
    user.assert_in_view("matrix")

    user.page.evaluate("scrollTo(0, 0)")
    box = user.box("canvas")
    user.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] * 15.5 / 40)
    user.assert_in_view("matrix")
    user.page.mouse.move(0, 0)
    user.press("Home")
    assert user.text(".at") == "selected weight[15, 0]"


def test_the_readout_stays_in_a_short_window(user, file):
    user.open(file, size=(1240, 320))
    user.enter("weight", "0, 0")
    user.assert_in_view("matrix")
    user.page.evaluate("scrollTo(0, document.body.scrollHeight)")
    user.page.mouse.click(*user.in_memory(Q.layout.offset(7, 200)))
    user.assert_shows(Q, (7, 200))
    user.assert_in_view("memory")
    user.press(*["ArrowUp"] * 15)
    user.assert_shows(Q, (0, 72))
    user.assert_in_view("memory")
