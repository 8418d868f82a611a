"""The drawn graph in a browser."""

import itertools
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import expect

import jaxgraph
from jaxgraph.views.explorer import report
from jaxgraph.views.explorer.overlay import Fact, Measure, Overlay
from tests.debug.test_compare import FEED, layers, spoiled
from tests.explorer.driver import Explorer, item, rectangles
from tests.explorer.test_browser import MARKUP, demo_profile
from tests.provenance.networks import compiled, demo, looping
from tests.provenance.test_names import chain
from tests.support import floats, parse

pytestmark = pytest.mark.browser


def heat(page, name):
    return float(item(page, name).evaluate("(each) => each.style.getPropertyValue('--heat')"))


def tangle(seed):
    """Random edges between nodes of random modules, so that the data goes back and forth."""
    rng, nodes = np.random.default_rng(seed), []
    for i in range(40):
        a, b = rng.integers(max(0, i - 8), i + 1, 2)
        nodes.append(f'["m{rng.integers(3)}/s{rng.integers(2)}/n{i}"] t{i + 1} = Add(t{a}, t{b})')
    return parse(f"g (float[4] t0) => (float[4] t40) {{ {' '.join(nodes)} }}")


@pytest.mark.parametrize("model", [demo()[0], tangle(0), tangle(1)], ids=["demo", "0", "1"])
def test_data_flows_down_and_no_nodes_overlap(explore, model):
    drawn = rectangles(explore(jaxgraph.load(model).compile()).page)
    writers = {name: node.name for node in model.graph.node for name in node.output}
    for node in model.graph.node:
        assert all(drawn[writers[x]][3] < drawn[node.name][1] for x in node.input if x in writers)
    for a, b in itertools.combinations(drawn.values(), 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def test_the_graph_and_the_panes_select_each_other(explore):
    explorer = explore(compiled(demo))
    page = explorer.page
    item(page, "stem/Conv").click()
    assert explorer.lit_nodes() == ["stem/Conv"] and explorer.in_sight("hlo", "recorded")
    expect(explorer.story.locator("h3")).to_contain_text(
        ["Attributes", "Inputs", "Outputs", "Rules"]
    )
    expect(explorer.story.locator(".attributes")).to_contain_text("strides(2,2)")
    expect(explorer.story.locator(".tensor").first).to_contain_text("image f32[1,3,32,32]")
    expect(page.locator("#graph text.haloed.faint").first).to_have_text("f32[1,64,16,16]")
    explorer.press("1", "End", "k")
    expect(item(page, "head/MatMul")).to_have_attribute("data-tie", "recorded")
    expect(item(page, "head/MatMul")).to_be_in_viewport(ratio=1)


def test_modules_fold_and_unfold(explore):
    explorer = explore(compiled(demo))
    page = explorer.page
    item(page, "stem", ".box").locator(".fold").click()
    expect(item(page, "stem", ".closed")).to_contain_text("5 nodes")
    assert "stem/Relu" not in rectangles(page)
    explorer.click("onnx", "stem/Relu")
    assert "stem/Relu" in rectangles(page)
    explorer.press("g", "Backspace")
    assert explorer.heading == "stem" and "stem/Relu" not in rectangles(page)
    explorer.press("Enter")
    assert "stem/Relu" in rectangles(page)


def test_walking_to_producers_and_consumers(explore):
    explorer = explore(compiled(demo), "#node=stem/Transpose")
    explorer.press("g")
    steps = {"ArrowDown": "attention/query", "ArrowRight": "attention/key", "k": "stem/Transpose"}
    for key, id in steps.items():
        explorer.press(key)
        assert explorer.heading == id


def test_a_kernel_is_an_outline_around_its_nodes(explore):
    program = compiled(demo)
    kernel = max(program.kernels(), key=lambda each: len(each.nodes))
    page = explore(program, f"#kernel={kernel.name}").page
    is_outlined = """(vertices) => vertices.filter((each) => {
      const { e, f } = each.transform.baseVal[0].matrix;
      return document.querySelector(".outline.lit .rim").isPointInStroke({ x: e - 5, y: f + 9 });
    }).map((each) => each.querySelector("title").textContent)"""
    assert set(page.locator(".vertex").evaluate_all(is_outlined)) == set(kernel.nodes)


def test_pan_zoom_and_fit(explore):
    explorer = explore(compiled(demo))
    page = explorer.page
    left, top, right, _ = rectangles(page)["stem/Conv"]
    page.mouse.move(left + 5, top + 5)
    page.mouse.down()
    page.mouse.move(left + 45, top + 25, steps=2)
    page.mouse.up()
    assert rectangles(page)["stem/Conv"][:2] == pytest.approx([left + 40, top + 20], abs=1)
    assert explorer.lit_nodes() == []
    explorer.press("g", "+")
    zoomed = rectangles(page)["stem/Conv"]
    assert zoomed[2] - zoomed[0] == pytest.approx(1.25 * (right - left), abs=1)
    explorer.press("f")
    frame = page.locator("#graph svg").bounding_box()
    assert all(
        frame["y"] <= y <= frame["y"] + frame["height"]
        for each in rectangles(page).values()
        for y in each[1::2]
    )


def test_colour_shows_the_time_or_the_fate(explore):
    profile = demo_profile()
    page = explore(compiled(demo), profile=profile).page
    longest = max(each.seconds for each in profile.by_node.values())
    assert heat(page, "stem/Conv") == pytest.approx(profile.by_node["stem/Conv"].seconds / longest)
    page.get_by_label("Colour").select_option("fate")
    expect(item(page, "head/Identity")).to_have_attribute("data-colour", "removed")


def test_colour_shows_a_comparisons_error(page, tmp_path):
    jaxgraph.compare(layers(), spoiled(), FEED).report(tmp_path / "errors.html")
    page.goto((tmp_path / "errors.html").as_uri())
    assert 1 == heat(page, "two/MatMul") > heat(page, "three/MatMul") > heat(page, "two/Tanh") == 0
    page.get_by_label("Colour").select_option("accumulated")
    assert heat(page, "two/Tanh") > heat(page, "one/Relu") == 0
    page.locator("#story .chip").first.click()
    assert Explorer(page).heading == "two/MatMul"
    expect(page.locator("#story")).to_contain_text("dB arises here")


def test_a_comparisons_page_stands_alone(page, tmp_path):
    """The largest error is at a folded node, in a model too large to show those at first."""
    steps = " ".join(f'["tail/n{i}"] t{i + 1} = Neg(t{i})' for i in range(60))
    text = f"""g (float[4,8] x) => (float[4,8] t60) {{
        ["head/scale"] a = Mul(x, w)  ["table/lookup"] b = Neg(v)  t0 = Add(a, b)  {steps} }}"""
    w, v = floats(4, 8, seed=1), floats(4, 8, seed=2)
    paths = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    for path, model in zip(
        paths, (parse(text, w=w, v=v), parse(text, w=w * 1.05, v=v * 1.1)), strict=True
    ):
        path.write_bytes(model.SerializeToString())
    result = jaxgraph.compare(*paths, FEED)
    result.report(tmp_path / "errors.html")
    page.goto((tmp_path / "errors.html").as_uri())
    assert heat(page, "table/lookup") == 1 and 0 < heat(page, "head/scale") < 0.2
    expect(page.locator("#graph output")).to_contain_text("table/lookup")
    expect(page.locator("#story .ranked")).to_have_text(
        [
            "float.onnx (63 nodes)",
            "int8.onnx (63 nodes)",
            "head/scale5.0e-2 · 26.0 dB",
            re.compile(rf"^t60.* {result.outputs[0].snr_db:.1f} dB"),
            "table/lookup1.0e-1 · 20.0 dB",
            "head/scale5.0e-2 · 26.0 dB",
            "table1.0e-1 · 20.0 dB",
            "head5.0e-2 · 26.0 dB",
        ]
    )
    page.locator("#story .chip").last.click()
    expect(page.locator("#story")).to_contain_text("26.0 dB arises here")


def test_any_overlay_colours_the_graph_and_adds_to_the_story(page, tmp_path):
    errors = {"stem/Conv": np.inf, "head/MatMul": 0.01}
    facts = {"stem/Conv": [Fact("types", MARKUP)]}
    overlay = Overlay("int8", [Measure("rounding", "from rounding", errors)], node_facts=facts)
    report(compiled(demo)._runner, tmp_path / "overlay.html", None, overlay)
    page.goto((tmp_path / "overlay.html").as_uri() + "#node=stem/Conv")
    assert 1 == heat(page, "stem/Conv") > heat(page, "head/MatMul") > heat(page, "stem/Relu") == 0
    expect(page.locator("#story")).to_contain_text(f"infinite from roundingtypes{MARKUP}")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_name_can_be_read_on_its_colour(explore, theme):
    page = explore(compiled(demo), profile=demo_profile()).page
    page.evaluate("(theme) => (document.documentElement.dataset.theme = theme)", theme)
    colours = """(all) => all.map((x) => [x, x.parentNode.querySelector("rect")].map((x) => {
      const context = new OffscreenCanvas(1, 1).getContext("2d");
      context.fillStyle = getComputedStyle(x).fill;
      context.fillRect(0, 0, 1, 1);
      return [...context.getImageData(0, 0, 1, 1).data.slice(0, 3)];
    }))"""
    for colour in ("time", "fate"):
        page.get_by_label("Colour").select_option(colour)
        rgb = np.array(page.locator(".vertex > text").evaluate_all(colours)) / 255
        linear = np.where(rgb < 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
        luminance = linear @ [0.2126, 0.7152, 0.0722] + 0.05
        assert (luminance.max(1) / luminance.min(1)).min() >= 4.5  # WCAG's level AA


@pytest.mark.usefixtures("full_driver")
def test_the_saved_picture_stands_alone_and_its_names_are_text(explore):
    page = explore(jaxgraph.load(chain(["first", MARKUP])).compile()).page
    with page.expect_download() as download:
        page.get_by_role("button", name="SVG").click()
    picture = ElementTree.parse(download.value.path())
    assert MARKUP in [each.text for each in picture.findall(".//{*}title")]
    assert {each.tag.partition("}")[2] for each in picture.iter()} == {
        "svg",
        "g",
        "rect",
        "path",
        "text",
        "title",
    }
    assert all(each.get("fill").startswith("rgb") for each in picture.findall(".//{*}rect"))


def test_a_loop_follows_its_body(explore):
    drawn = rectangles(explore(compiled(looping)).page)
    assert drawn["step"][1] < drawn["squash"][1] < drawn["loop"][1]


def test_a_loops_carried_value_has_edges_in_and_back(explore):
    page = explore(compiled(looping), "#node=step").page
    edges = page.locator(".edge.lit > title").all_text_contents()
    assert {each.split()[0] for each in edges} == {"x", "a", "t"}
    back = page.locator(".edge.back.lit path").bounding_box()
    drawn = rectangles(page)
    assert drawn["step"][1] < back["y"] + 5 < drawn["step"][3]
    assert drawn["squash"][1] < back["y"] + back["height"] - 5 < drawn["squash"][3]


def test_a_scan_feeds_its_state_and_its_rows_to_its_body(explore):
    model = parse("""g (float[4] start, float[3,4] rows) => (float[4] end, float[3,4] all) {
        end, all = Scan(start, rows) <num_scan_inputs = 1, body = b (float[4] s, float[4] r)
            => (float[4] next, float[4] out) { [add] next = Add(s, r)  out = Neg(next) }> }""")
    page = explore(jaxgraph.load(model).compile(), "#node=add").page
    edges = page.locator(".edge.lit > title").all_text_contents()
    assert {each.split()[0] for each in edges} == {"start", "rows", "s", "next"}
    expect(page.locator(".edge.back")).to_have_count(1)


def test_a_long_model_without_modules_is_folded_in_parts(explore):
    nodes = " ".join(f"[n{i}] t{i + 1} = Identity(t{i})" for i in range(999))
    model = parse(f"g (float[4] t0) => (float[4] y) {{ {nodes} y = Sin(t999) }}")
    page = explore(jaxgraph.load(model).compile(), "#node=n503").page
    expect(item(page, "n503")).to_be_in_viewport()
    assert len(rectangles(page)) <= 100
