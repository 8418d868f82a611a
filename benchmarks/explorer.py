"""A report's size, and the time to write it, open it and click: `python -m benchmarks.explorer`.

Opening and clicking are timed in the page, up to the end of the frame that shows the result.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser

import jaxgraph
from benchmarks import scale, timing, zoo
from benchmarks.browser import chromium

_CLOCK = """
const afterPaint = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
const since = (start) => afterPaint().then(() => performance.now() - start);
addEventListener("load", () => (window.opened = since(0)));
addEventListener("click", (event) => (window.clicked = since(event.timeStamp)), true);
"""


def open_and_click(browser: Browser, path: Path) -> tuple[float, float]:
    """In milliseconds, and for the click the median of ten."""
    page = browser.new_page(viewport={"width": 1600, "height": 1000})
    page.add_init_script(_CLOCK)
    page.goto(path.as_uri())
    opening, clicks = page.evaluate("opened"), []
    for row in range(1, 11):
        page.locator("#onnx .gutter").nth(row).click()
        clicks.append(page.evaluate("clicked"))
    page.close()
    return opening, statistics.median(clicks)


def measure(name: str, model: jaxgraph.Model, feed: dict[str, np.ndarray]) -> None:
    program = model.compile(feed, target="cpu")
    profile = program.profile(feed)
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        path = Path(folder, "report.html")
        writing = timing.seconds(lambda: program.report(path, profile=profile))
        opening, click = np.median([open_and_click(browser, path) for _ in range(5)], axis=0)
        print(
            f"{name:12} {len(program.source_map().nodes()):6,} nodes: "
            f"{path.stat().st_size / 1e6:.1f} MB, written in {writing:.1f} s, "
            f"opens in {opening / 1e3:.2f} s, a click takes {click:.0f} ms "
            f"(Chromium {browser.version})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000, help="of the generated model")
    nodes = parser.parse_args().nodes
    print(timing.describe_machine())
    measure("bert", jaxgraph.load(zoo.path("bert")), zoo.inputs("bert"))
    generated = jaxgraph.load(scale.stacked(scale.transformer, nodes))
    measure("transformer", generated, {"x": np.ones(scale.SHAPE, np.float32)})
