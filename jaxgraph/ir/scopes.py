"""The scope token that carries symbols through JAX and XLA: `onnx[id|id]`.

Ordinary names stay as they are, so `grep -F` finds them. What XLA would cut or escape is
percent-encoded, as are `#` and `::`, at which its GPU profiler cuts a kernel's title. A set too
long for the token ends in `%+key`, a key into the source map.
"""

from __future__ import annotations

import hashlib
import re
import string
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

from jaxgraph.ir.graph import Graph, Node
from jaxgraph.ir.ledger import Origin

# JAX drops a scope when the whole op_name passes 1,024 bytes. The rest is left for what JAX, and
# a user's own transformations, put around the tokens.
_BUDGET = 768
_CONTROL_FLOW_OVERHEAD = len("/while/body/closed_call/")
_SAFE = "".join(sorted(set(string.punctuation + " ") - set("@\"'\\[]|%#")))
_KEY_MARK = "%+"
_TOKEN = re.compile(r"onnx\[([^\[\]]*)\]")

_HEAVIEST_FIRST = (
    re.compile(r"Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN"),
    re.compile(r"Softmax|Norm|Pool|Reduce|Erf|Gelu|Relu|Tanh|Sigmoid"),
    re.compile(r"^(?!Reshape|Transpose|Squeeze|Unsqueeze|Flatten|Identity|Cast|Constant)"),
    re.compile(""),
)


class Scope(NamedTuple):
    token: str
    ids: tuple[str, ...]  # those that the token spells out
    key: str | None  # set when more did not fit


def assign(graph: Graph) -> dict[Node, str]:
    """A token for each node that has symbols and does work."""
    return dict(_assign(graph, _BUDGET))


def _assign(graph: Graph, budget: int) -> Iterator[tuple[Node, str]]:
    for node in graph:
        token = ""
        if node.symbols and not node.is_constant:
            ids = heaviest_first(list(node.symbols), graph.ledger.origins)
            token = encode(ids, budget // 3 if node.bodies else budget)
            yield node, token
        for body in node.bodies:
            yield from _assign(body, budget - len(token) - _CONTROL_FLOW_OVERHEAD)


def is_product(op_type: str) -> bool:
    return bool(_HEAVIEST_FIRST[0].search(op_type))


def heaviest_first(ids: list[str], origins: Mapping[str, Origin]) -> list[str]:
    def rank(id: str) -> int:
        op_type = origins[id].op_type if id in origins else ""
        return next(i for i, pattern in enumerate(_HEAVIEST_FIRST) if pattern.search(op_type))

    return sorted(ids, key=rank) if len(ids) > 1 else ids


def encode(ids: list[str], budget: int = _BUDGET) -> str:
    parts = list(map(escape, ids))
    whole = f"onnx[{'|'.join(parts)}]"
    if len(whole) <= budget:
        return whole
    key = _KEY_MARK + hashlib.blake2b(whole.encode(), digest_size=6).hexdigest()
    room, kept = budget - len(f"onnx[{key}]"), []
    for part in parts:
        if len(part) < room:
            kept.append(part)
            room -= len(part) + 1
    return f"onnx[{'|'.join([*kept, key])}]"


def decode(op_name: str) -> list[Scope]:
    """Every token in an `op_name`, outermost first, whatever wraps or joins them."""
    scopes = []
    for match in _TOKEN.finditer(op_name):
        parts = match[1].split("|")
        key = parts.pop().removeprefix(_KEY_MARK) if parts[-1].startswith(_KEY_MARK) else None
        scopes.append(Scope(match[0], tuple(map(_unescape, filter(None, parts))), key))
    return scopes


def escape(id: str) -> str:
    return quote(id, safe=_SAFE, errors="surrogatepass").replace("::", "%3A%3A")


def _unescape(part: str) -> str:
    try:
        return unquote(part, errors="surrogatepass")
    except UnicodeDecodeError:  # not a token of ours
        return part
