"""The page in a browser, with real clicks and keys."""

import functools
import re
import statistics

import numpy as np
import pytest
from playwright.sync_api import expect

import jaxgraph
from tests.explorer.driver import PANES, Explorer
from tests.provenance.networks import compiled, demo, looping
from tests.provenance.test_names import chain
from tests.support import floats, parse

pytestmark = pytest.mark.browser

GELU = [f"mlp/gelu/{name}" for name in ("Div", "Erf", "Add", "Mul", "Mul_1")]
MARKUP = '</script><img src=x onerror="document.title=`run`"><!--'


@functools.cache
def demo_profile():
    return compiled(demo).profile(demo()[1], runs=1)


def background(locator):
    return locator.evaluate("(each) => getComputedStyle(each).background")


def test_a_click_in_any_pane_lights_and_scrolls_the_others(explore):
    explorer = explore(compiled(demo))
    assert not any("erf" in line for line in explorer.in_sight("stablehlo"))
    explorer.click("tree", "stem")
    explorer.click("onnx", "mlp/gelu/Erf")
    assert explorer.lit_nodes() == ["mlp/gelu/Erf"]
    assert all(explorer.in_sight(pane, "recorded") for pane in PANES)
    assert any("erf" in line for line in explorer.in_sight("stablehlo", "recorded"))

    for pane in PANES[1:]:
        explorer.click("onnx", "mlp/gelu/Erf")
        explorer.page.locator(f"#{pane} .cursor .gutter").click()
        assert [id for id in explorer.lit_nodes() if "gelu" in id] == GELU


def test_the_story_has_the_rules_and_leads_to_the_neighbours(explore):
    program = compiled(demo)
    explorer = explore(program, "#node=stem/BatchNorm")
    expect(explorer.story.locator("ol code").first).to_have_text("batch_norm_into_conv")
    cards = explorer.story.locator(".kernel header .link:first-child")
    expect(cards).to_have_text(list(program.explain("stem/BatchNorm").kernels))
    explorer.story.get_by_role("button", name="stem/Conv").first.click()
    assert explorer.lit_nodes() == ["stem/Conv"]
    fed = explorer.story.locator("dt:text-is('feeds') + dd button").first
    name = fed.text_content()
    fed.click()
    assert explorer.heading == name
    explorer.click("onnx", "stem/Relu")
    explorer.story.get_by_role("button", name="body").first.click()
    expect(explorer.page.locator("#hlo .cursor code")).to_have_text(re.compile(r"^%.* \{$"))


@pytest.mark.gpu_compiler
def test_an_inferred_link_looks_different_from_both_ends(explore):
    """cuDNN's call absorbs the Relu, and keeps only the name of the convolution."""
    explorer = explore(compiled(demo, "h100"))
    explorer.click("onnx", "stem/Relu")
    (call,) = explorer.in_sight("hlo", "inferred")
    assert "cudnn-conv" in call
    explorer.page.locator("#hlo .cursor .gutter").click()
    assert explorer.lit_nodes("recorded") == ["stem/Conv", "stem/BatchNorm"]
    assert explorer.lit_nodes("inferred") == ["stem/Relu"]
    assert "gradient" in background(explorer.row("onnx", "stem/Relu"))
    assert "gradient" not in background(explorer.row("onnx", "stem/Conv"))


def test_search_by_name_op_type_and_kernel(explore):
    program = compiled(demo)
    explorer = explore(program)
    explorer.search("GELU mul")
    assert explorer.in_sight("tree") == ["mlp", "gelu", "Mul", "Mul_1"]
    for key, id in (("Enter", GELU[3]), ("Enter", GELU[4]), ("Shift+Enter", GELU[3])):
        explorer.press(key)
        assert explorer.lit_nodes() == [id]
    explorer.press("Escape")
    explorer.search("op:Mul")
    expect(explorer.page.locator("#found")).to_have_text("3 nodes")
    explorer.press("Escape")
    explorer.search(program.kernels()[-1].name)
    explorer.press("Enter")
    assert explorer.heading == program.kernels()[-1].name


def test_search_by_tensor_weight_and_exact_id(explore):
    explorer = explore(compiled(demo), "#node=mlp/gelu/Mul")
    for query, id in (
        ("mlp/gelu/Mul", GELU[3]),
        ("wq", "attention/query"),
        ("active", "stem/Relu"),
    ):
        explorer.search(query)
        explorer.press("Enter")
        assert explorer.heading == id
        explorer.press("Escape")


def test_an_exact_match_comes_first_in_any_letter_case(explore):
    explorer = explore(jaxgraph.load(chain(["a/MatMul", "a/Mul_1", "a/Mul", "A/mul"])).compile())
    width = explorer.page.locator("#search").bounding_box()["width"]
    for query, id in (("A/MUL", "a/Mul"), ("A/mul", "A/mul"), ("MUL", "a/Mul"), ("a", "a")):
        explorer.search(query)
        assert explorer.page.locator("#search").bounding_box()["width"] == width
        assert "/" not in query or explorer.in_sight("tree")[0] == id
        explorer.press("Enter")
        assert explorer.heading == id
        explorer.press("Escape")


def test_search_shows_the_kernels_of_every_stage(explore):
    text = """g (float[8] x) => (float[?, ?] y) {
        a = Sin(x)  b = Floor(a)  i = NonZero(b)  c = Cast<to=1>(i)  d = Sin(c)  e = Floor(d)
        j = NonZero(e)  y = Cast<to=1>(j) }"""
    program = jaxgraph.load(parse(text)).compile()
    program.run({"x": floats(8)})
    names = [kernel.name for kernel in program.kernels()]
    local = statistics.mode(name.rpartition("/")[2] for name in names)
    namesakes = [name for name in names if name.rpartition("/")[2] == local]
    assert len(namesakes) > 1
    explorer = explore(program)
    for query in (f"%{local}", local.replace(".", "_").replace("-", "_")):
        explorer.search(query)
        assert explorer.in_sight("tree")[: len(namesakes)] == namesakes
        for name in namesakes:
            explorer.press("Enter")
            assert explorer.heading == name
        explorer.press("Escape")
    explorer.search(local[1:-1])
    expect(explorer.page.locator("#found")).to_contain_text("kernels")
    explorer.page.evaluate("(name) => (location.hash = `kernel=${name}`)", local.upper())
    expect(explorer.story.locator("h2")).to_have_text(namesakes[0])


def test_back_returns_to_a_click_after_steps(explore):
    explorer = explore(compiled(demo), "#node=stem/Relu")
    explorer.story.locator(".kernel .link").first.click()
    clicked = explorer.heading
    explorer.press("]", "]")
    explorer.page.go_back()
    expect(explorer.story.locator("h2")).to_have_text(clicked)


def test_the_story_scrolls_by_key_and_keeps_the_focus(explore):
    explorer = explore(compiled(demo), "#module=attention")
    explorer.press("s", "End")
    expect(explorer.story).not_to_have_js_property("scrollTop", 0)
    explorer.press("Tab", "Enter")
    assert explorer.heading.startswith("attention/")
    expect(explorer.story).to_be_focused()


def test_short_names_tell_the_layers_apart(explore):
    names = [f"net/layer.{i}/{part}/output/dense/Op" for i in range(2) for part in ("a", "b")]
    explorer = explore(jaxgraph.load(chain(names)).compile(), "#module=net")
    chips = explorer.story.locator("h3:text('4 nodes') ~ .chip")
    expect(chips).to_have_text([name.removeprefix("net/") for name in names])


def test_sizes_and_the_theme_are_remembered(explore):
    explorer = explore(compiled(demo))
    page = explorer.page
    light = background(page.locator("body"))
    page.locator("#after-sidebar").hover()
    page.mouse.down()
    page.mouse.move(500, 400)
    page.mouse.up()
    before = page.locator("#onnx").bounding_box()["height"]
    page.locator("#after-onnx").press("ArrowDown")
    explorer.press("t")
    page.reload()
    assert page.locator("#sidebar").bounding_box()["width"] == pytest.approx(500, abs=2)
    assert page.locator("#onnx").bounding_box()["height"] > before
    assert background(page.locator("body")) != light


def test_the_tree_and_the_filter_by_fate(explore):
    explorer = explore(compiled(demo))
    explorer.row("tree", "stem").locator(".caret").click()
    assert explorer.in_sight("tree")[:2] == ["stem", "attention"]
    explorer.click("tree", "stem")
    assert explorer.lit_nodes() == [node.name for node in demo()[0].graph.node[:5]]
    for fate in ("removed", "folded"):
        explorer.page.locator("#fates").get_by_role("button", name=fate).click()
    assert explorer.in_sight("tree") == ["head", "Identity", "Transpose"]
    assert explorer.lit_nodes(None)[1:-1] == ["head/Identity", "head/Transpose"]


def test_keys(explore):
    program = compiled(demo)
    explorer = explore(program)
    page = explorer.page
    explorer.press("1", "ArrowDown", "j", "j")
    assert explorer.lit_nodes() == ["stem/BatchNorm"]
    explorer.press("End", "k")
    assert explorer.lit_nodes() == ["head/MatMul"]
    explorer.press("m", "Home", "ArrowLeft", "ArrowDown")
    assert explorer.heading == "attention"
    explorer.press("3", "n", "n", "N")
    expect(page.locator("#stablehlo output")).to_have_text(re.compile(r"^2 of \d+ linked"))
    explorer.press("Escape")
    assert explorer.lit_nodes() == []
    explorer.press("]", "]", "]", "[")
    assert explorer.heading == program.kernels()[1].name
    explorer.press("4", "z")
    expect(page.locator(".pane:visible h2")).to_have_text(["XLA HLO"])
    explorer.press("z", "?")
    expect(page.get_by_role("dialog")).to_be_visible()
    explorer.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert explorer.lit_nodes() or explorer.lit_nodes("inferred")


def test_the_address_restores_a_selection(explore):
    explorer = explore(compiled(demo), "#node=nowhere")
    page, headings = explorer.page, []
    expect(explorer.story).to_contain_text("nothing called nowhere")
    for pane, text in (("tree", "stem"), ("onnx", "stem/Relu"), ("ir", "conv["), ("hlo", "~")):
        explorer.click(pane, text)
        before = explorer.heading, explorer.lit_nodes()
        page.reload()
        assert (explorer.heading, explorer.lit_nodes()) == before
        headings.append(explorer.heading)
    page.go_back()
    expect(explorer.story.locator("h2")).to_have_text(headings[-2])
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy link").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == page.evaluate("location.href")


def test_dragging_over_text_does_not_select_but_the_next_click_does(explore):
    explorer = explore(compiled(demo))
    code, mouse = (
        explorer.row("onnx", "stem/Relu").locator("code").bounding_box(),
        explorer.page.mouse,
    )
    mouse.move(code["x"] + 20, code["y"] + 8)
    mouse.down()
    mouse.move(code["x"] + 120, code["y"] + 8, steps=2)
    mouse.up()
    assert "Relu" in explorer.page.evaluate("String(getSelection())")
    assert explorer.lit_nodes() == []
    explorer.click("onnx", "stem/Conv")
    assert explorer.lit_nodes() == ["stem/Conv"]


@pytest.mark.filterwarnings("ignore::jaxgraph.errors.PerformanceWarning")
def test_a_program_without_a_kernel(explore):
    model = parse("g (string[2] x) => (string[2] y) { [join] y = StringConcat(x, x) }", opset=20)
    feed = {"x": np.array(["a", "b"], object)}
    program = jaxgraph.load(model).compile(feed)
    explorer = explore(program, profile=program.profile(feed, runs=1))
    explorer.press("]")
    explorer.click("onnx", "join")
    expect(explorer.story).to_contain_text("host: it runs outside XLA")
    expect(explorer.page.locator("#hlo output")).to_have_text("none linked")


def test_a_loop_selects_its_body(explore):
    explorer = explore(compiled(looping))
    explorer.click("onnx", "loop: Loop")
    assert explorer.lit_nodes() == ["loop", "keep", "step", "squash"]
    expect(explorer.page.locator("#hlo .cursor")).to_contain_text(" while(")


@pytest.mark.usefixtures("full_driver")
def test_a_profile_is_on_the_lines_and_in_the_flame_chart(explore):
    profile = demo_profile()
    explorer = explore(compiled(demo), profile=profile)
    page, slowest = explorer.page, profile.kernels[0]

    def seconds(row):
        number, unit = row.locator(".time").text_content().lstrip("≤").split()
        return pytest.approx(float(number) * {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3}[unit], rel=0.01)

    assert seconds(explorer.row("onnx", "stem/Conv")) == profile.by_node["stem/Conv"].seconds
    expect(explorer.row("onnx", "stem/Conv").locator(".time")).to_contain_text("≤")
    explorer.press("]")
    assert seconds(page.locator("#hlo .cursor")) == slowest.seconds

    def width(frame):
        return frame.bounding_box()["width"]

    whole = width(page.locator(".frame").first)
    module, share = max(profile.by_module.items(), key=lambda item: item[1].own_seconds)
    frame = page.locator(".frame.module", has_text=re.compile(f"^{module} "))
    assert width(frame) == pytest.approx(whole * share.own_seconds / profile.total_seconds, abs=1)
    frame.dblclick()
    assert explorer.heading == module and width(frame) == whole
    expect(explorer.story).to_contain_text("in kernels that hold only its nodes")
    page.get_by_role("button", name="Zoom out").click()
    page.locator(f".frame[title^='{slowest.name}\\a ']").click()
    assert explorer.heading == slowest.name


def test_the_flame_chart_scrolls_to_the_selected_kernel(explore):
    program = jaxgraph.load(chain(["a/b/c/d/e/f/g/h/i/j/k/l/Op"])).compile()
    explorer = explore(program, profile=program.profile({"t0": floats(4, 8)}, runs=1))
    explorer.press("]")
    expect(explorer.page.locator(".frame.cursor")).to_be_in_viewport(ratio=0.9)


@pytest.mark.usefixtures("full_driver")
def test_light_and_dark(explore):
    explorer = explore(compiled(demo))
    body = explorer.page.locator("body")
    light = background(body)
    explorer.page.emulate_media(color_scheme="dark")
    assert light.startswith("rgb(255, 255, 255)") and background(body) != light
    explorer.press("t")
    assert background(body) == light


def test_names_stay_text(explore, tmp_path):
    names = [MARKUP, f"{MARKUP}/__proto__/x", "__proto__", "constructor", "a&b=c#d %41+{{7*7}}"]
    model = chain([*names, "line\nbreak"])
    model.graph.input[0].name = model.graph.node[0].input[0] = MARKUP
    model.graph.node[0].doc_string = model.graph.doc_string = model.doc_string = MARKUP
    model.graph.node[2].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', '<b>constructor</b>', 'op']"
    )
    path = tmp_path / "<img src=x onerror=run()>.onnx"
    path.write_bytes(model.SerializeToString())
    program = jaxgraph.load(path).compile()
    feed = {MARKUP: floats(4, 8)}
    explorer = explore(program, profile=program.profile(feed, runs=1))
    page = explorer.page
    explorer.press("1", "j")
    addresses = {}
    for name in [*names, r"'line\nbreak'"]:
        explorer.press("j")
        addresses[name] = page.evaluate("location.href")  # `page.url` can lag behind a key
    for name, address in addresses.items():
        page.goto(address)
        expect(explorer.story.locator("h2")).to_have_text(name)
        assert explorer.in_sight("stablehlo", "recorded")
        assert page.locator("img, b:text('constructor')").count() == 0
    assert MARKUP in page.locator("#signature").text_content()
    assert page.title() == f"{path.name} · jaxgraph"
    explorer.search("__proto__")
    expect(page.locator("#found")).to_have_text("2 nodes")


@pytest.mark.parametrize("script", ["<script>document.title = 'run'", "<script src='other.js'>"])
def test_the_policy_blocks_other_scripts(browser, tmp_path, script):
    if "src" in script and browser.browser_type.name == "firefox":
        pytest.xfail("Firefox lets a page from the disk load a script from the disk")
    (tmp_path / "other.js").write_text("document.title = 'run'")
    html = compiled(demo).report()._html.replace("</body>", f"{script}</script></body>")
    (tmp_path / "report.html").write_text(html, "utf-8")
    with browser.new_page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        assert page.title() != "run" and Explorer(page).in_sight("onnx")


def test_two_reports_in_a_notebook_stay_apart(page, tmp_path):
    cells = [compiled(network).report()._repr_html_() for network in (demo, looping)]
    (tmp_path / "notebook.html").write_text('<meta charset="utf-8">' + "".join(cells), "utf-8")
    page.goto((tmp_path / "notebook.html").as_uri())
    first, second = (Explorer(page.frame_locator("iframe").nth(i)) for i in range(2))
    first.click("onnx", "stem/Relu")
    second.click("onnx", "step: MatMul")
    assert (first.lit_nodes(), second.lit_nodes()) == (["stem/Relu"], ["step"])
    expect(first.page.locator("#copy")).to_be_hidden()
    assert "#" not in page.url
    assert page.evaluate("document.querySelector('iframe').contentDocument") is None


def test_inline_it_follows_jupyters_theme_and_fits_a_small_window(browser, tmp_path):
    cell = compiled(demo).report()._repr_html_()
    body = f'<meta charset="utf-8"><body data-jp-theme-light="false">{cell}'
    (tmp_path / "notebook.html").write_text(body, "utf-8")
    with browser.new_page(viewport={"width": 950, "height": 720}, color_scheme="null") as page:
        page.goto((tmp_path / "notebook.html").as_uri())
        frame = page.frame_locator("iframe")
        assert background(frame.locator("body")).startswith("rgb(20, 23, 28)")
        expect(page.locator("iframe")).to_be_in_viewport(ratio=1)
        expect(page.get_by_text("Trust this notebook")).to_be_hidden()
        expect(frame.locator(".vertex").first).to_be_in_viewport(ratio=1)
        frame.locator("#hlo h2").click()
        assert len(Explorer(frame).in_sight("hlo")) > 15


def test_ten_thousand_nodes_draw_only_the_rows_in_sight(explore):
    """All but the last are no-ops, which keeps XLA's part of the test short."""
    nodes = [f'["layer.{i // 100}/n{i}"] t{i + 1} = Identity(t{i})' for i in range(9999)]
    model = parse(f"g (float[4] t0) => (float[4] y) {{ {' '.join(nodes)} [last] y = Sin(t9999) }}")
    explorer = explore(jaxgraph.load(model).compile())
    explorer.page.locator("#onnx .rows").hover()
    explorer.page.mouse.wheel(0, 100_000)
    explorer.click("onnx", "n5003:")
    assert explorer.in_sight("tree", "recorded") == ["n5003"]
    explorer.press("End", "k")
    assert explorer.lit_nodes() == ["last"] and explorer.in_sight("hlo", "recorded")
    assert explorer.page.locator(".row").count() < 200
