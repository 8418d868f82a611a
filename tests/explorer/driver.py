"""Reads a report: in a browser as its user sees it, or as the data in the file."""

import json
import re

PANES = ("onnx", "ir", "stablehlo", "hlo")

_ROWS_IN_SIGHT = """(list) => {
  const { top, bottom } = list.getBoundingClientRect();
  return [...list.querySelectorAll(".row")]
    .filter((row) => row.getBoundingClientRect().top >= top - 1)
    .filter((row) => row.getBoundingClientRect().bottom <= bottom + 1)
    .map((row) => [row.dataset.tie, row.querySelector("code, .name").textContent.trim()]);
}"""

_RECTANGLES = """(items) => items.map((item) => {
  const { left, top, right, bottom } = item.querySelector("rect").getBoundingClientRect();
  return [item.querySelector("title").textContent, [left, top, right, bottom]];
})"""


def item(page, name, kind=".vertex"):
    return page.locator(f"#graph {kind}").filter(has=page.locator(f"> title:text-is('{name}')"))


def rectangles(page, kind=".vertex"):
    return dict(page.locator(f"#graph {kind}").evaluate_all(_RECTANGLES))


class Explorer:
    def __init__(self, page):
        self.page, self.story = page, page.locator("#story")

    def row(self, pane, text):
        return self.page.locator(f"#{pane} .row", has_text=text).first

    def click(self, pane, text):
        self.row(pane, text).locator(".gutter, .name").click()

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def search(self, query):
        self.press("/")
        self.page.keyboard.type(query)

    def in_sight(self, pane, tie=None):
        """The rows that are scrolled into view, or those of them that are lit in one way."""
        selector = "#tree" if pane == "tree" else f"#{pane} .rows"
        rows = self.page.locator(selector).evaluate(_ROWS_IN_SIGHT)
        return [text for lit, text in rows if tie in (None, lit)]

    def lit_nodes(self, tie="recorded"):
        return [text.partition(": ")[0] for text in self.in_sight("onnx", tie)]

    @property
    def heading(self):
        return self.story.locator("h2").text_content()


def data(report):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', report._html)[1])


def linked_lines(report, pane):
    """Each line of a pane, with the ids of its nodes."""
    document = data(report)
    listing = document["panes"][PANES.index(pane)]
    ids = [[document["nodes"][n]["id"] for n in nodes] for nodes, _ in document["links"]]
    pairs = zip(listing["texts"], listing["links"], strict=True)
    return [(text, ids[link]) for text, link in pairs]


def lines_of(report, pane, id):
    return "\n".join(text for text, ids in linked_lines(report, pane) if id in ids)
