"""The explorer's page for a whole layer, in headless Chromium."""

import importlib
import shutil
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from layoutalg.viz.explorer import page
from layoutalg.viz.explorer.source import Source
from refkernels.bench import random_weights, show

_MOVES = 15
_NEXT_FRAME = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def report(shape: tuple[int, int] = (4096, 14336)) -> None:
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if chromium is None:
        raise ValueError("this benchmark needs chromium on the PATH, and: pip install playwright")
    playwright = importlib.import_module("playwright.sync_api").sync_playwright
    scene = Source(random_weights(*shape)).first("")
    with TemporaryDirectory() as folder, playwright() as driver:
        path = Path(folder, "layer.html")
        page.write(path, scene, (shape[0] - 1, shape[1] - 1), scene.q.tile, 4)
        browser = driver.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        tab = browser.new_page(viewport={"width": 1240, "height": 1000})
        session = tab.context.new_cdp_session(tab)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def clocks() -> tuple[float, float]:
            metrics = session.send("Performance.getMetrics")["metrics"]
            return time.perf_counter(), next(
                m["value"] for m in metrics if m["name"] == "ThreadTime"
            )

        def timed(action: Any, argument: str) -> list[float]:
            """Until the next frame is drawn."""
            before = clocks()
            action(argument)
            tab.evaluate(_NEXT_FRAME)
            return [1e3 * (end - start) for start, end in zip(before, clocks(), strict=True)]

        rows = {"open on the last weight": timed(tab.goto, path.as_uri())}
        tab.focus(".matrix")
        for name, key in (("move by one weight", "ArrowLeft"), ("move to a new view", "PageUp")):
            moves = [timed(tab.keyboard.press, key) for _ in range(_MOVES)]
            rows[name] = [median(each) for each in zip(*moves, strict=True)]
        show(
            f"The explorer of {shape[0]} x {shape[1]}, {path.stat().st_size / 1e6:.0f} MB:",
            ["", "ms", "ms of the page's thread"],
            ([name, *(f"{ms:.0f}" for ms in times)] for name, times in rows.items()),
        )
