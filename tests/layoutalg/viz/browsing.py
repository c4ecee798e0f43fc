"""Drives the explorer in a browser, with a real pointer, keyboard and touch."""

import os
import shutil
from functools import partial

import pytest

BROWSERS = {
    "chromium": ("chromium", "chromium-browser", "google-chrome"),
    "firefox": ("firefox-esr", "firefox"),
}
WIDE = 1240, 1100
_HEADER, _ROW_HEIGHT = 18, 15


def launch(playwright, kind):
    path = next(filter(None, map(shutil.which, BROWSERS[kind])), None)
    if path is None:
        assert kind == "firefox" or not os.environ.get("REQUIRE_BROWSER"), "Chromium is missing"
        pytest.skip(f"{kind} is not installed")
    if kind == "firefox":  # this channel drives an ordinary Firefox, through WebDriver BiDi
        return playwright.firefox.launch(channel="moz-firefox", executable_path=path)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    # With no GPU, Chromium would emulate one, at several times the cost of drawing directly.
    return playwright.chromium.launch(executable_path=path, args=[*quiet, "--disable-gpu"])


class Visitor:
    """One tab, which tests share. A request to anywhere but `site` counts as trouble."""

    def __init__(self, browser, site="file:"):
        self._site = site
        self.page, self.trouble = browser.new_page(has_touch=True), []
        self.page.set_default_timeout(600_000)
        self.page.on("pageerror", lambda error: self.trouble.append(error))
        self.page.on("request", self._note_any_request)
        self.text = partial(self.page.eval_on_selector, expression="e => e.textContent")
        self._size, self._visits = None, 0
        # Playwright sends no touches to an ordinary Firefox.
        is_touched = browser.browser_type.name == "chromium"
        self.tap = self.page.touchscreen.tap if is_touched else self.page.mouse.click

    def _note_any_request(self, request):
        if not request.url.startswith((self._site, "blob:", "about:", "data:")):
            self.trouble.append(request)

    def resize(self, size):
        if size != self._size:
            self.page.set_viewport_size({"width": size[0], "height": size[1]})
        self._size = size

    def open(self, path, link="", size=WIDE):
        self.page.mouse.move(0, 0)
        self.resize(size)
        self._visits += 1
        self.page.goto(f"{path.as_uri()}?{self._visits}{link}")

    def wait_until(self, condition, argument=None):
        """Polling by the clock spares the browser from drawing frames all the while."""
        self.page.wait_for_function(condition, arg=argument, polling=50)

    def wait_for(self, selector, text):
        self.wait_until(
            "([s, t]) => document.querySelector(s)?.textContent.includes(t)", [selector, text]
        )

    def fields(self):
        return dict(
            self.page.eval_on_selector_all(
                "[data-field]", "all => all.map(e => [e.dataset.field, e.textContent])"
            )
        )

    def box(self, selector):
        return self.page.eval_on_selector(selector, "e => e.getBoundingClientRect().toJSON()")

    def place(self, grid, row, column):
        """The middle of a cell, in the window."""
        box, drawn = self.box(f".{grid} svg"), self.drawn(grid)
        x = box["x"] + drawn["margin"] + (column + 0.5) * drawn["cell"]
        return x, box["y"] + _HEADER + (row + 0.5) * _ROW_HEIGHT

    def drawn(self, grid):
        found = self.page.eval_on_selector(f".{grid}", "e => ({...e.dataset})")
        return {name: float(found[name]) for name in ("first", "columns", "margin", "cell")}

    def in_matrix(self, line, k):
        return self.place("matrix", line % 16, k % self.drawn("matrix")["columns"])

    def in_memory(self, offset):
        drawn = self.drawn("memory")
        return self.place("memory", *divmod(offset - drawn["first"], drawn["columns"]))

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def enter(self, name, text):
        self.page.eval_on_selector(
            f"[name={name}]", "(e, t) => (e.focus(), e.value = t)", str(text)
        )
        self.press("Enter")

    def colours(self, grid):
        """The fills that a grid uses, and the legend's as pairs of text and fill."""
        return self.page.evaluate(
            """(grid) => [
                [...document.querySelectorAll(`.${grid} [fill]`)].map((e) => getComputedStyle(e).fill),
                [...document.querySelectorAll(".key i")].map((e) => [e.textContent, e.style.background]),
            ]""",  # noqa: E501
            grid,
        )

    def colour_at(self, x, y):
        return self.page.evaluate(
            """(at) => getComputedStyle(
                document.elementsFromPoint(...at).find((e) => e.hasAttribute("fill"))).fill""",
            [x, y],
        )

    def choose(self, name, label):
        self.page.select_option(f"[name={name}]", label=label)

    def assert_shows(self, q, at, words=4):
        found, place = self.fields(), q.locate(*at)
        assert found["at"] == str(list(at))
        assert [found[name] for name in ("offset", "word", "byte", "scale-index", "lane")] == [
            str(number)
            for number in (
                q.layout.offset(*at), place.word, place.byte, place.scale_index,
                place.word // words % 32,
            )
        ]  # fmt: skip
        assert found["nibble"] == ("low", "high")[place.nibble]
        assert float(found["value"]) == pytest.approx(place.value, rel=1e-4)

    def assert_in_view(self, grid):
        """The selected cell and the whole readout are in the window, and apart."""
        cursor, readout = self.box(f".{grid} .cursor"), self.box(".readout")
        for box in (cursor, readout):
            assert 0 <= box["left"] < box["right"] <= self._size[0]
            assert -1 <= box["top"] < box["bottom"] <= self._size[1] + 1
        assert cursor["bottom"] <= readout["top"] or cursor["top"] >= readout["bottom"]
