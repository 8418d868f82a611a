"""How well names come back after a random fifth of them is hidden from the optimized HLO.

`python -m benchmarks.inference [model ...]`. A hidden name is gone from every instruction. Its
recorded links to kernels are the truth, so a link that the full map only infers counts for nothing.
"""

from __future__ import annotations

import random
import re
import sys
from collections import Counter

import jaxgraph
from benchmarks import zoo
from jaxgraph.ir import scopes
from jaxgraph.provenance.alignment.attribution import Attribution
from jaxgraph.provenance.hlo import parser

_OP_NAME = re.compile(r'op_name="(?:[^"\\]|\\.)*"')


def score(program: jaxgraph.Program, seed: int = 0) -> Counter[str]:
    """Counts of the links that were `hidden`, that came `back`, and that were made up (`wrong`)."""
    (stage,) = program.source_map()._stages
    text = program.hlo()
    tokens = sorted({scope.token for scope in scopes.decode(text)})
    hidden = set(random.Random(seed).sample(tokens, max(len(tokens) // 5, 1)))
    ids = {id for token in hidden for id in stage.scopes[token]}
    hidden |= {token for token in tokens if not ids.isdisjoint(stage.scopes[token])}

    def hide(op_name: re.Match[str]) -> str:
        is_hidden = any(scope.token in hidden for scope in scopes.decode(op_name[0]))
        return 'op_name=""' if is_hidden else op_name[0]

    (module,) = parser.read(_OP_NAME.sub(hide, text))
    blind = Attribution(module, stage.plan, stage.scopes.__getitem__, stage.output_nodes)
    found = {(k.name, id) for k in blind.flow.kernels for id in blind.kernel(k).nodes if id in ids}
    full = {(k.name, id) for k in stage.kernels for id in k.nodes if id in ids}
    recorded = full - {(k.name, id) for k in stage.kernels for id in k.inferred}
    return Counter(hidden=len(recorded), back=len(found & recorded), wrong=len(found - full))


def precision_and_recall(counts: Counter[str]) -> tuple[float, float]:
    back = counts["back"]
    return back / max(back + counts["wrong"], 1), back / max(counts["hidden"], 1)


def main(names: list[str]) -> None:
    print("model       target rewrites  links precision recall")
    for name in names or ("resnet50", "bert", "distilgpt2", "minilm"):
        model = jaxgraph.load(zoo.path(name))
        for target in ("cpu", "h100"):
            for optimize in (True, False):
                program = model.compile(zoo.inputs(name), target=target, optimize=optimize)
                counts = sum((score(program, seed) for seed in range(5)), Counter[str]())
                precision, recall = precision_and_recall(counts)
                row = f"{name:11} {target:6} {optimize!s:8} {counts['hidden']:6}"
                print(f"{row} {precision:9.3f} {recall:6.3f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
