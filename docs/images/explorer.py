"""Remakes explorer.png: `python -m docs.images.explorer`. Needs Chromium and `cuda-compile`."""

import io
import tempfile
from pathlib import Path

import onnx
from PIL import Image

import jaxgraph
from benchmarks.browser import chromium
from jaxgraph.cli import demo_network

with tempfile.TemporaryDirectory() as folder, chromium() as browser:
    model, report = Path(folder, "demo.onnx"), Path(folder, "report.html")
    onnx.save(demo_network.build(), model)
    jaxgraph.load(model).compile(target="h100").report(report)
    page = browser.new_page(viewport={"width": 1440, "height": 780}, color_scheme="light")
    page.goto(f"{report.as_uri()}#node=stem/Relu")
    screenshot = Image.open(io.BytesIO(page.screenshot()))
screenshot.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=50).save(
    Path(__file__).with_suffix(".png"), optimize=True
)
