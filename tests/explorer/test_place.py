"""The graph keeps its reader's place, in an exported decoder on a small screen."""

import collections
import functools
import itertools
import random

import numpy as np
import pytest
from playwright.sync_api import expect

import jaxgraph
from tests.explorer.driver import Explorer, item, rectangles
from tests.models import seeded
from tests.support import parse

pytestmark = pytest.mark.browser

LAYER, ATTENTION = "model/layers.1", "model/layers.1/self_attn"

# Two frames, since a resize is only observed in the next one.
_PICTURE = """async () => {
  for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
  const describe = (each) => {
    const { left, top, right, bottom } = each.querySelector("rect").getBoundingClientRect();
    const isOpen = each.matches(".box:not(.closed)");
    return { name: each.firstChild.textContent, isOpen, sides: [left, top, right, bottom] };
  };
  const { left, top, right, bottom } = document.querySelector("#graph svg").getBoundingClientRect();
  return {
    pane: [left, top, right, bottom],
    boxes: [...document.querySelectorAll("#graph .box")].map(describe),
    cursors: [...document.querySelectorAll("#graph .cursor")].map(describe),
  };
}"""
_SIDES = """(texts) => texts.map((each) => {
  const { left, top, right, bottom } = each.getBoundingClientRect();
  const middle = (top + bottom) / 2; // browsers differ in the room around a text
  return [left, middle - 5, right, middle + 5];
})"""


@functools.cache
def decoder_page():
    feed = {name: np.ones((1, 2), np.int64) for name in ("input_ids", "position_ids")}
    feed["attention_mask"] = np.ones((1, 5), np.int64)
    for layer, part in itertools.product(range(3), ("key", "value")):
        feed[f"past_key_values.{layer}.{part}"] = np.zeros((1, 2, 3, 64), np.float32)
    return jaxgraph.load(seeded.model("narrow-optimum")).compile(feed).report()._html


@pytest.fixture
def decoder(page, tmp_path):
    def open(hash=""):
        (tmp_path / "decoder.html").write_text(decoder_page(), "utf-8")
        page.set_viewport_size({"width": 1280, "height": 720})
        page.goto((tmp_path / "decoder.html").as_uri() + hash)
        page.keyboard.press("g")
        return Explorer(page)

    return open


def overlap(a, b):
    return [min(a[i + 2], b[i + 2]) - max(a[i], b[i]) for i in (0, 1)]


def is_in_view(picture):
    """All of the selection, as far as the pane has room. Of an open box, a good part."""
    (cursor,), pane = picture["cursors"], picture["pane"]
    sizes = overlap(cursor["sides"], cursor["sides"])
    wanted = [min(size / 2, 90) for size in sizes] if cursor["isOpen"] else sizes
    rooms = overlap(pane, pane)
    seen = overlap(cursor["sides"], pane)
    return all(x >= min(size, room) - 8 for x, size, room in zip(seen, wanted, rooms, strict=True))


def folds(picture):
    """For each module that is drawn, whether each of its boxes is open."""
    states = collections.defaultdict(list)
    for box in picture["boxes"]:
        states[box["name"]].append(box["isOpen"])
    return states


def random_step(explorer, rng, picture):
    """Takes one, and returns its name."""
    page = explorer.page
    keys = ["ArrowDown"] * 5 + ["ArrowUp", "Enter"] * 3 + ["ArrowLeft", "ArrowRight", "Backspace"]
    clicks = [
        "click",
        "dblclick" if page.context.browser.browser_type.name == "chromium" else "click",
    ]
    step = rng.choice([*keys, *"+-fz]", "resize", "Folded", "search", *clicks])
    if step == "resize":
        page.set_viewport_size({"width": rng.randint(900, 1600), "height": rng.randint(560, 900)})
    elif step == "Folded":
        page.get_by_role("button", name="Folded", exact=True).click()
    elif step == "search":
        name = rng.choice(["mlp/Mul", "self_attn/o_proj", "self_attn/Shape", "input_layernorm"])
        page.evaluate("(name) => (search.value = name)", f"layers.{rng.randrange(3)}/{name}")
        explorer.press("/", "End", " ", "Enter", "Escape", "g")
    elif step in ("click", "dblclick"):
        left, top, right, bottom = picture["pane"]
        buttons = page.locator(".fold rect").evaluate_all(_SIDES)
        points = [((a + c) / 2, (b + d) / 2) for a, b, c, d in buttons if c - a > 6]
        points = [(x, y) for x, y in points if left + 8 < x < right - 8 and top < y < bottom]
        if not points:
            return "nothing"
        getattr(page.mouse, step)(*rng.choice(points))
    else:
        explorer.press(step)
    return step


@pytest.mark.parametrize("seed", range(2))
def test_after_any_step_the_selection_is_in_view_and_nothing_else_has_folded(decoder, seed):
    explorer, rng, steps = decoder(f"#module={LAYER}"), random.Random(seed), []
    picture = explorer.page.evaluate(_PICTURE)
    known = folds(picture)  # also of the boxes that others hide for a time
    for _ in range(80):
        steps.append(step := random_step(explorer, rng, picture))
        picture = explorer.page.evaluate(_PICTURE)
        assert is_in_view(picture), steps
        (cursor,), now = picture["cursors"], folds(picture)
        changed = {x for x in now if len(now[x]) == len(known[x]) and now[x] != known[x]}
        if step in ("search", "]"):  # they open what hides the selection
            around = (x for x in picture["boxes"] if min(overlap(x["sides"], cursor["sides"])) > 0)
            assert changed <= {x["name"] for x in around if x["isOpen"]}, steps
        elif step in ("click", "dblclick"):
            assert changed == {cursor["name"]}, steps
        else:
            assert changed <= ({cursor["name"]} if step in ("Enter", "Backspace") else set()), steps
        known |= now


@pytest.mark.parametrize("way", ["Backspace", "double click"])
def test_folding_from_the_bottom_of_a_block_shows_the_folded_box(decoder, way, request):
    explorer = decoder(f"#node=/{ATTENTION}/o_proj/MatMul")
    if way == "Backspace":
        explorer.press(way)
    else:
        request.getfixturevalue("full_driver")
        left, _, _, bottom = rectangles(explorer.page, ".cursor").popitem()[1]
        explorer.page.mouse.dblclick(left - 12, bottom + 12)
    assert explorer.heading == ATTENTION
    expect(item(explorer.page, ATTENTION, ".closed")).to_be_in_viewport(ratio=1)


def test_arrows_enter_an_open_box_and_rest_on_folded_ones(decoder):
    explorer = decoder()
    for layer in (0, 2, 1):
        explorer.search(f"/model/layers.{layer}/Add")
        explorer.press("Enter", "Escape", "g", "Backspace")
    for key, heading in (
        ("ArrowDown", "model/layers.2"),
        ("ArrowUp", LAYER),
        ("Enter", LAYER),
        ("ArrowDown", f"{LAYER}/input_layernorm"),
        ("ArrowDown", ATTENTION),
        ("ArrowUp", f"{LAYER}/input_layernorm"),
        ("ArrowUp", "model/layers.0"),
    ):
        explorer.press(key)
        assert explorer.heading == heading
    explorer.search("model/norm")
    explorer.press("Enter", "Escape", "g", "ArrowRight")
    assert explorer.heading == "model/norm"


def test_an_input_or_a_constant_does_not_show_all_that_is_folded(decoder):
    explorer = decoder()
    page = explorer.page
    explorer.press("f")
    drawn = rectangles(page, ":is(.vertex, .box)").keys()
    item(page, "position_ids").click()
    assert rectangles(page, ":is(.vertex, .box)").keys() == drawn
    assert is_in_view(page.evaluate(_PICTURE))
    explorer.search("/model/Constant_1")
    explorer.press("Enter")
    assert rectangles(page, ":is(.vertex, .box)").keys() == drawn | {"/model/Constant_1"}


def test_a_box_says_what_it_leaves_out_and_folded_puts_that_in(decoder):
    explorer = decoder(f"#node=/{LAYER}/Add")
    page, box = explorer.page, item(explorer.page, ATTENTION, ".box")
    names = [node.name for node in seeded.model("narrow-optimum").graph.node]
    count = sum(name.startswith(f"/{ATTENTION}/") for name in names)
    expect(box).to_contain_text(f" of {count} nodesNot in this box: ")
    before = rectangles(page)[f"/{LAYER}/Add"]
    page.get_by_role("button", name="Folded", exact=True).click()
    expect(box.locator("text.faint")).to_have_text(f"{count} nodes")
    assert rectangles(page)[f"/{LAYER}/Add"] == pytest.approx(before, abs=1)
    loose = {name for name in names if name.startswith("Constant_")}
    assert len(loose & rectangles(page).keys()) < len(loose) / 10  # the rest are with their readers


def test_it_opens_legible_and_its_buttons_leave_the_keys_in_the_graph(decoder):
    explorer = decoder(f"#module={ATTENTION}")
    page = explorer.page

    def height():
        _, top, _, bottom = rectangles(page)[f"/{LAYER}/Add"]
        return bottom - top

    assert (first := height()) >= 0.9 * 34
    explorer.press("1")
    page.get_by_label("Larger").click()
    assert height() == pytest.approx(1.25 * first, abs=1)
    explorer.press("1")
    page.get_by_role("button", name="Fit").click()
    explorer.press("Enter")
    expect(item(page, ATTENTION, ".box:not(.closed)")).to_have_count(1)


def test_no_type_overlaps_another_or_a_node(decoder):
    explorer = decoder(f"#node=/{ATTENTION}/Softmax")
    explorer.page.get_by_role("button", name="Folded", exact=True).click()
    types = explorer.page.locator("text.faint.haloed").evaluate_all(_SIDES)
    items = list(rectangles(explorer.page, ":is(.vertex, .closed)").values())
    assert len(types) > len(items) / 2
    pairs = itertools.chain(itertools.combinations(types, 2), itertools.product(types, items))
    assert all(min(overlap(a, b)) < 2 for a, b in pairs)


@pytest.mark.usefixtures("full_driver")
def test_enter_acts_on_the_clicked_one_of_a_modules_boxes(explore):
    names = ["m/a", "m/b", "between", "m/c", "m/d"]
    nodes = " ".join(f'["{name}"] t{i + 1} = Sin(t{i})' for i, name in enumerate(names))
    model = parse(f"g (float[4] t0) => (float[4] t5) {{ {nodes} }}")
    explorer = explore(jaxgraph.load(model).compile())
    item(explorer.page, "m", ".box").last.locator(".fold").dblclick()
    assert {"m/a", "m/c"} & rectangles(explorer.page).keys() == {"m/a"}
    explorer.press("Enter")
    assert {"m/a", "m/c"} <= rectangles(explorer.page).keys()
