"""One of each object that shows itself, and readers for what they show."""

import functools
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np

import jaxgraph
from jaxgraph.rewrites import Op, rule
from tests.support import parse

NETWORK = """
g (float[4,8] x) => (float[4,8] y) <float[2] unused = {1, 2}> {
  ["a/turn"] wt = Transpose(w)
  ["a/dot"]  h = MatMul(x, wt)
  ["a/same"] i = Identity(h)
  ["b/neg"]  n = Neg(i)
  ["b/sin"]  s = Sin(n)
  ["b/log"]  y = Log(s)
  ["dead"]   d = Cos(x)
}"""
FEED = {"x": np.full((4, 8), 0.25, np.float32)}  # h is 2, and the log of sin(-2) is NaN


@rule(Op("neg", "x"))
def wrong(b, x):
    return b.abs(x)


@functools.cache
def everything(prefix=""):
    """`prefix` goes before the name of each node and each tensor."""
    proto = parse(NETWORK, w=np.ones((8, 8), np.float32))
    graph = proto.graph
    for each in (*graph.node, *graph.input, *graph.output, *graph.initializer):
        each.name = prefix + each.name
    for names in (each for node in graph.node for each in (node.input, node.output)):
        names[:] = [prefix + name for name in names]
    model, feed = jaxgraph.load(proto), {prefix + "x": FEED["x"]}
    program = model.compile(feed)
    profile = program.profile(feed, runs=1)
    return {
        "model": model,
        "program": program,
        "graph": program.graph,
        "explanation": program.explain(prefix + "b/sin"),
        "kernels": program.kernels(),
        "nodes": program.source_map().nodes(),
        "source map": program.source_map(),
        "profile": profile,
        "timed kernels": profile.kernels,
        "shares": profile.by_node,
        "dump": program.dump(feed),
        "verification": model.verify(feed, rules=[wrong]),
        "comparison": jaxgraph.compare(model, model, feed, options_b={"rules": [wrong]}),
        "quantization": model.quantize().quantization,
        "diagnosis": model.diagnose(feed),
        "diff": jaxgraph.diff(program, model.compile(feed, optimize=False)),
    }


class Page(HTMLParser):
    def __init__(self, subject):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(subject._repr_html_().partition("</style>")[2])

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def texts(picture):
    """The lines of text that dot really draws."""
    svg = ElementTree.fromstring(picture.pipe("svg"))
    return [each.text.replace("\xa0", " ") for each in svg.iterfind(".//{*}text")]
