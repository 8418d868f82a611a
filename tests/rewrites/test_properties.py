"""Any rules, in any order, leave a random model's results as they were.

For a long search with new examples, set JAXGRAPH_EXAMPLES to their number.
"""

import os
import random

import numpy as np
import onnx.printer
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from jaxgraph import ir
from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.importing.frontier import Frontier, import_stage, types_of
from jaxgraph.converters.reading.files import read_model
from jaxgraph.rewrites import pipeline
from jaxgraph.rewrites.engine import driver
from jaxgraph.rewrites.engine.rules import RuleContext
from jaxgraph.rewrites.targets import gpu, precision
from tests.graphs import execute, fired, rules_of
from tests.rewrites.random_graphs import FEED, feed_of, random_model
from tests.support import oracle

EXAMPLES = int(os.environ.get("JAXGRAPH_EXAMPLES", 0))

# A seed for the model, because Hypothesis's own draws favour each choice's first option.
# Half precision changes results on purpose, and cuDNN's attention cannot run here.
LEFT_OUT = (*precision.RULES, gpu.attention_to_cudnn)
RULES = [rule for rule in pipeline.BUILT_IN if rule not in LEFT_OUT]

seeds = st.integers(0, 2**32)
all_but_some = st.builds(
    lambda order, skipped: order[skipped:],
    st.permutations(RULES),
    st.integers(0, len(RULES)) | st.integers(0, 5),
)
schedules = st.lists(all_but_some, min_size=1, max_size=3) | st.sampled_from(
    [list(pipeline.ALL_RULES.passes(RuleContext(platform))) for platform in ("cpu", "gpu")]
)


def rewritten(model, ids, schedule, feed=FEED):
    stage = import_stage(Frontier.of(read_model(model).graph), types_of(feed), {}, Dialect({}))
    assert sorted(stage.graph.ledger.origins) == sorted(ids)
    for rules in schedule:
        driver.apply(stage.graph, [rules], RuleContext())  # raises unless it converges
        ir.verify(stage.graph)  # which also looks for each of the origins
    return stage


def examples(count):
    return settings(
        max_examples=EXAMPLES or count,
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@examples(60)
@given(seeds, schedules)
def test_rules_keep_the_results(seed, schedule):
    check(seed, schedule, FEED)


@examples(10)
@given(seeds, schedules)
def test_so_do_the_library_fusions_that_start_at_4096_elements(seed, schedule):
    check(seed, schedule, feed_of(batch=256))


def check(seed, schedule, feed):
    model, ids = random_model(random.Random(seed), feed)
    note(onnx.printer.to_text(model))
    stage = rewritten(model, ids, schedule, feed)
    outputs = execute(stage.graph, feed)
    for name, expected in oracle(model, feed).items():
        # A small result may be the difference of terms of about one, or of its neighbours' size.
        sizes = np.abs(expected)
        terms = max(1, np.median(sizes[sizes > 0])) if sizes.any() else 1
        bounds = 1e-4 * np.maximum(sizes, terms)
        actual = outputs[stage.results[name]]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert np.isclose(actual, expected, rtol=0, atol=bounds).all(), (actual, expected)


def test_the_random_models_give_every_algebraic_rule_work():
    seen = set()
    for seed in range(200):
        stage = rewritten(
            *random_model(random.Random(seed)), pipeline.ALL_RULES.passes(RuleContext())
        )
        seen.update(fired(stage.graph))
    wanted = {rule.name for rule in (*pipeline._ALGEBRA, *rules_of("integer kernels"))}
    assert wanted - seen == set()
