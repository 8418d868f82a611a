"""Stacks of small layers, and a look at the regions that ran them."""

import collections

from tests.support import floats, parse

WIDTH = 8
X = floats(3, WIDTH)


def stack(layers, body="", inputs="", outputs="", after="", **constants):
    """`body` makes `h{i}` of `a{i}`. Layer i makes `x{i + 1}` of `x{i}`, with its own weights."""
    text = ""
    for i in range(layers):
        own = body(i) if callable(body) else (body or "h{i} = Tanh(a{i})").format(i=i)
        text += f"""
            [up{i}] p{i} = MatMul(x{i}, u{i})  a{i} = Add(p{i}, b{i})  {own}
            [down{i}] q{i} = MatMul(h{i}, d{i})  s{i} = Sin(q{i})  x{i + 1} = Add(x{i}, s{i})"""
        constants[f"u{i}"], constants[f"d{i}"] = floats(2, WIDTH, WIDTH, seed=i) / 4
        constants[f"b{i}"] = floats(WIDTH, seed=i)
    header = '<ir_version: 10, opset_import: ["" : 17, "own" : 1]>'
    signature = f"(float[n, {WIDTH}] x{inputs}) => (y{outputs})"
    return parse(
        f"{header} g {signature} {{ x0 = Abs(x) {text} y = Neg(x{layers}) {after} }}", **constants
    )


def last_runner(model):
    return model._runners.values()[-1]


def calls(stage):
    """How often each region is called, most often first."""
    schedule = stage.regional.schedule.calls if stage.regional else ()
    return sorted(collections.Counter(call.region for call in schedule).values(), reverse=True)
