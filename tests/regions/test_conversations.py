"""A decoder's steps in regions: its KV caches stay in place, and its next capacity is ready."""

import copy
import functools
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxgraph
from jaxgraph.compiler import build
from jaxgraph.compiler.buckets import Buckets
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.regional import Regional
from tests.buckets.support import poisoned
from tests.graphs import wait_for_helpers
from tests.regions.support import calls
from tests.state import decoders
from tests.state.decoders import STATE, FeedingBack, steps
from tests.support import assert_same, reference_session

pytestmark = pytest.mark.usefixtures("small_layers")
both_kinds = pytest.mark.parametrize("kind", ["spelled_out", "built"])

LAYERS = 5


@functools.cache
def loaded(kind):
    proto = getattr(decoders, kind)(LAYERS)
    return proto, jaxgraph.load(proto), reference_session(proto)


def oracle_loop(kind):
    empty = np.zeros((1, decoders.GROUPS, 0, decoders.SIZE), np.float32)
    return FeedingBack(
        loaded(kind)[2], {f"past.{i}.{x}": empty for i in range(LAYERS) for x in "kv"}
    )


def conversation(kind, prompt, tokens):
    proto, model, _ = loaded(kind)
    feeds = list(steps(proto, np.ones((1, prompt)), [1] * tokens))
    return model.with_state(STATE), oracle_loop(kind), feeds


@both_kinds
def test_a_conversation_that_outgrows_its_cache(kind):
    decoder, expected, feeds = conversation(kind, 60, 8)
    for feed in feeds:
        with poisoned():
            assert_same(decoder.run(feed), expected(feed))
        assert calls(decoder._session.state.runner.first)[0] >= LAYERS - 1


@pytest.mark.parametrize("has_generated", [False, True])
def test_after_a_warm_up_generate_runs_whole_programs(has_generated, monkeypatch):
    model = jaxgraph.load(decoders.spelled_out(3))
    if has_generated:
        model.with_state().generate([[1, 2]], max_new_tokens=3)
    model.with_state().warm_up(max_length=6)
    monkeypatch.setattr(Regional, "__call__", lambda *_: pytest.fail("a region has run"))
    assert len(model.with_state().generate([[1, 2]], max_new_tokens=3)[0]) == 3


@both_kinds
def test_each_cache_stays_in_its_memory(kind):
    decoder, _, feeds = conversation(kind, 60, 3)
    addresses = []
    for feed in feeds:
        decoder.run(feed)
        addresses.append([x.unsafe_buffer_pointer() for x in decoder._session.state.held.buffers])
    assert addresses[1] == addresses[2] == addresses[3]


@both_kinds
def test_a_refused_step_and_a_copy(kind):
    decoder, expected, feeds = conversation(kind, 60, 3)
    for feed in feeds:
        with pytest.raises(jaxgraph.Error, match="the index 50 is out of range"):
            decoder.run(feed | {"input_ids": np.full_like(feed["input_ids"], decoders.WORDS)})
        twin, outputs = copy.deepcopy(decoder), expected(feed)
        assert_same(twin.run(feed), outputs)
        assert_same(decoder.run(feed), outputs)


def test_a_rewind():
    decoder, expected, feeds = conversation("built", 60, 3)
    for feed in feeds[:2]:
        decoder.run(feed), expected(feed)
    decoder.run(feeds[2] | {"input_ids": np.array([[7]])})
    mask = np.pad(feeds[2]["attention_mask"], ((0, 0), (0, 1)))
    assert_same(decoder.run(feeds[2] | {"attention_mask": mask}), expected(feeds[2]))


@both_kinds
def test_ctrl_c_between_two_layers_undoes_the_step(kind):
    decoder, expected, (*feeds, last) = conversation(kind, 60, 2)
    for feed in feeds:
        decoder.run(feed), expected(feed)
    regional = decoder._session.state.runner.first.regional
    planned, handler = list(regional._steps), signal.getsignal(signal.SIGINT)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return planned[3][0](*arguments)

    changed = [*planned[:3], (interrupted, *planned[3][1:]), *planned[4:]]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.object(regional, "_steps", changed), pytest.raises(KeyboardInterrupt):
            decoder.run(last)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_same(decoder.run(last), expected(last))


@pytest.mark.parametrize("length", [30, 62], ids=["in a thread", "at once"])
def test_the_next_capacity_is_compiled_ahead_and_changes_no_bit(length):
    proto, compile = loaded("built")[0], Executable._compile
    prompt, first, *others = steps(proto, np.ones((1, length)), [1] * (66 - length))
    decoder, stalls = jaxgraph.load(proto).with_state(STATE), []

    def noted(executable, options):
        if threading.current_thread() is threading.main_thread():
            stalls.append(executable.name)
        return compile(executable, options)

    results = [decoder.run(prompt), decoder.run(first)]
    head = decoder._session.state.runner.first.regional.schedule.calls[-1].region
    wait_for_helpers()
    with mock.patch.object(Executable, "_compile", noted):
        results += map(decoder.run, others)
    assert stalls == ["move_state"]
    assert decoder._session.state.runner.first.regional.schedule.calls[-1].region is head

    with mock.patch.object(Buckets, "_compile_ahead"):
        alone = jaxgraph.load(proto).with_state(STATE)
        assert_same([*map(alone.run, (prompt, first, *others))], results, 0)


def test_the_first_token_imports_and_pads_the_model_once():
    proto = loaded("built")[0]
    prompt, first = steps(proto, np.ones((1, 5)), [1])
    decoder, expected = jaxgraph.load(proto).with_state(STATE), oracle_loop("built")
    decoder.run(prompt), expected(prompt)
    with (
        mock.patch.object(Buckets, "_compile_ahead", return_value=None),
        mock.patch.object(build, "import_stage", wraps=build.import_stage) as imports,
        mock.patch.object(build, "pad", wraps=build.pad) as pads,
    ):
        assert_same(decoder.run(first), expected(first))
    assert (imports.call_count, pads.call_count) == (1, 1)


def test_a_process_ends_cleanly_while_a_thread_compiles():
    script = """
import numpy as np, jaxgraph
from tests.state import decoders
decoder = jaxgraph.load(proto := decoders.built(20)).with_state(decoders.STATE)
for feed in decoders.steps(proto, np.ones((1, 5)), [1]):
    decoder.run(feed)
assert decoder._session.state.runner.first.regional
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_small_layers_are_called_several_at_once(monkeypatch):
    monkeypatch.undo()
    dims = {"batch": 1, "new": 1, "past": range(2, 60), "head_size": decoders.SIZE}
    with mock.patch.object(Buckets, "_compile_ahead"):
        decoder = jaxgraph.load(decoders.built(30)).with_state(STATE, dims=dims)
    assert 3 <= calls(decoder._session.state.runner.first)[0] <= 10
