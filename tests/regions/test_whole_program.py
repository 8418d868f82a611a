"""What compiles ahead of traffic, or shows kernels, makes the whole program, which then runs."""

import threading
from unittest import mock

import pytest

import jaxgraph
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.regional import Regional
from tests.graphs import compilations
from tests.regions.support import WIDTH, X, calls, stack
from tests.support import assert_same, floats, oracle

pytestmark = pytest.mark.usefixtures("small_layers")

PROTO, FEED = stack(6), {"x": X}


def runs_whole(run, feed=FEED):
    with (
        mock.patch.object(Regional, "__call__", side_effect=AssertionError),
        compilations() as seen,
    ):
        outputs = run(feed)
    assert_same(outputs, oracle(PROTO, feed))
    assert not seen


def by_name(session):
    return lambda feed: {"y": session.run(None, feed)[0]}


def test_a_program_after_a_run():
    model = jaxgraph.load(PROTO)
    model.run(FEED)
    runs_whole(model.compile(FEED).run)
    runs_whole(model.run)


@pytest.mark.parametrize("show", ["explain", "profile"])
def test_a_session_names_each_layer(show):
    session = jaxgraph.InferenceSession(PROTO)
    session.run(None, FEED)
    assert calls(session._last.first)[0] == 6
    text = str(session.explain("down4") if show == "explain" else session.profile(FEED).by_node)
    assert "down4" in text
    assert len({session.explain(f"down{i}").kernels[0] for i in range(6)}) == 6
    runs_whole(by_name(session))


def test_a_dump_has_every_layer(tmp_path):
    model = jaxgraph.load(PROTO)
    model.run(FEED)
    model.run(FEED, dump_to=tmp_path)
    text = "".join(jaxgraph.annotate(tmp_path).values())
    assert all(f"down{i}" in text for i in range(6))
    runs_whole(model.run)


@pytest.mark.parametrize("has_run", [False, True])
def test_warm_up_compiles_each_bucket_once(has_run):
    session = jaxgraph.InferenceSession(PROTO, dims={"n": range(1, 7)})
    if has_run:
        session.run(None, FEED)
    with compilations() as seen:
        session.warm_up()
    assert len(seen) == 4  # for 1, 2, 4 and 6
    for n in range(1, 7):
        runs_whole(by_name(session), {"x": floats(n, WIDTH)})


def test_warm_up_compiles_two_buckets_at_once():
    program = jaxgraph.load(PROTO).compile(dims={"n": range(2, 7)})
    both, compile = threading.Barrier(2, timeout=120), Executable._compile

    def meeting(*arguments):
        both.wait()
        return compile(*arguments)

    with (
        mock.patch("jaxgraph.util.ahead.thread_count", return_value=2),
        mock.patch.object(Executable, "_compile", meeting),
    ):
        program.warm_up()
    runs_whole(program.run)


def test_a_bucket_that_xla_refuses_in_warm_up_leaves_its_sizes_exact():
    program, compile = jaxgraph.load(PROTO).compile(dims={"n": range(3, 7)}), Executable._compile

    def refusing(executable, options):
        if "sizes" in executable.inputs:
            raise jaxgraph.Error("no room")
        return compile(executable, options)

    with mock.patch.object(Executable, "_compile", refusing):
        program.warm_up()
        runs_whole(program.run)


@pytest.mark.gpu_compiler
def test_a_gpu_has_no_regions():
    for target in ("cpu", "h100"):
        step = jaxgraph.load(PROTO).with_state({"x": "y"}, dims={"n": 3}, target=target)
        assert bool(calls(step._session.state.runner.first)) == (target == "cpu")
