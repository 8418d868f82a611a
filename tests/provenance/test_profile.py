import csv
import functools
import io
import json
from types import SimpleNamespace

import jax
import pytest

import jaxgraph
from jaxgraph.ir import scopes
from jaxgraph.provenance import trace
from jaxgraph.provenance.profile import Profile
from tests.provenance.networks import compiled, looping, staged, transformer


@functools.cache
def measured(network):
    return compiled(network).profile(network()[1], runs=2)


def test_every_kernel_is_timed_and_named():
    profile = measured(transformer)
    assert {k.name for k in profile.kernels} == {k.name for k in compiled(transformer).kernels()}
    assert profile.named_fraction == 1
    assert profile.total_seconds == pytest.approx(sum(k.seconds for k in profile.kernels))
    assert profile.total_seconds > 0 < profile.wall_seconds


def test_shared_time_is_never_split():
    profile = measured(transformer)
    for id, share in profile.by_node.items():
        holding = [kernel for kernel in profile.kernels if id in kernel.nodes]
        assert share.own_seconds == pytest.approx(
            sum(k.seconds for k in holding if k.nodes == (id,))
        )
        assert share.seconds == pytest.approx(sum(kernel.seconds for kernel in holding))
    inside = [k for k in profile.kernels if all(id.startswith("/layer.1/") for id in k.nodes)]
    assert profile.by_module["/layer.1"].own_seconds == pytest.approx(
        sum(k.seconds for k in inside)
    )
    assert "/layer.0/attention" in profile.by_module
    assert profile.by_op_type["MatMul"].seconds > 0


def test_a_loop_counts_its_iterations_and_not_its_body_again():
    (dot,) = [kernel for kernel in measured(looping).kernels if kernel.kind == "dot"]
    assert dot.calls == 20

    source_map = compiled(looping).source_map()
    module = source_map._stages[0].module
    events = [trace.Event(module, dot.within, "thread", 0, 1000)]
    events += [trace.Event(module, dot.name, "another thread", 100 * i, 90) for i in range(10)]
    events += [trace.Event("jit_someone_else", dot.name, "thread", 0, 5000)]
    profile = Profile(source_map, events, wall_seconds=1e-6, runs=1)
    seconds = {kernel.name: kernel.seconds for kernel in profile.kernels}
    assert seconds == pytest.approx({dot.name: 900e-9, dot.within: 100e-9})


def test_all_stages_are_covered():
    profile = measured(staged)
    assert {"before", "after"} <= set(profile.by_node)
    assert profile.named_fraction == 1


def event_of(name, start_ns, duration_ns, **stats):
    return SimpleNamespace(name=name, start_ns=start_ns, duration_ns=duration_ns, stats=stats)


@pytest.mark.parametrize(("mark", "lasted"), [(900_002, 100_000), (1_500_000, 1_500_000)])
def test_a_kernel_is_not_charged_for_those_that_waited_for_it(mark, lasted):
    launching = [event_of("relu", 0, 5, hlo_op="relu", _p=7)]
    finishing = [
        event_of("ThunkExecutor::Execute", 100_000, 800_000),
        event_of("dot", 100_001, 799_998, hlo_op="dot"),
        event_of("end: relu", mark, 1, _c=7),
    ]
    lines = [SimpleNamespace(name=str(i), events=e) for i, e in enumerate((launching, finishing))]
    events = trace.instruction_events([SimpleNamespace(name="/host:CPU", lines=lines)])
    assert [event.duration_ns for event in events] == [lasted, 799_998]


def test_a_kernel_that_runs_on_the_thread_pool_lasts_until_its_end():
    launch = event_of("conv", 100, 5, hlo_op="conv", _p=7)
    end = event_of("end: conv", 900, 1, _c=7)
    lines = [SimpleNamespace(name=f"thread {i}", events=[e]) for i, e in enumerate((launch, end))]
    (event,) = trace.instruction_events([SimpleNamespace(name="/host:CPU", lines=lines)])
    assert event.duration_ns == 800


def test_on_a_gpu_only_the_streams_count():
    def line(name, duration):
        event = event_of("fusion.1", 0, duration, hlo_op="fusion.1", hlo_module="m")
        return SimpleNamespace(name=name, events=[event])

    host = SimpleNamespace(name="/host:CPU", lines=[line("python", 1)])
    lines = [line("Stream #13(Compute)", 20), line("XLA Ops", 300)]
    events = trace.instruction_events([host, SimpleNamespace(name="/device:GPU:0", lines=lines)])
    assert [event.duration_ns for event in events] == [20]


@pytest.mark.gpu_compiler
def test_a_program_for_an_absent_gpu_has_no_profile():
    with pytest.raises(jaxgraph.Error, match="only compiles"):
        compiled(transformer, "h100").profile(transformer()[1])


def test_titles_of_gpu_kernels_pass_through_the_profilers_own_parser():
    names = ["/encoder/layer.0/Add", "Conv#0", "aten::add", "f(x/y", "a,b/{c"]
    tokens = [scopes.encode([name]) for name in names]
    prefixes = [*tokens, *(token.rpartition("/")[0] for token in tokens)]

    def launch():
        for i, prefix in enumerate(prefixes):
            with jax.profiler.TraceAnnotation(f"Thunk:#name={prefix},hlo_op=fusion.{i},id=7#"):
                pass

    events, _ = trace.record(launch, 1)
    assert [event.instruction for event in events] == [f"fusion.{i}" for i in range(len(prefixes))]


def gpu_profile(network, launches, runs=1):
    """Each launch takes a microsecond, and is given as its stats."""
    source_map = compiled(network).source_map()
    prefix = f"jit(f)/onnx[/model,hlo_module={source_map._stages[0].module},program_id=3"
    events = [event_of("launch", 1000 * i, 1000) for i in range(len(launches))]
    for event, stats in zip(events, launches, strict=True):
        event.stats = {"prefix": prefix, **stats} if stats else {}
    stream = SimpleNamespace(name="Stream #13(Compute)", events=events)
    found = trace.instruction_events([SimpleNamespace(name="/device:GPU:0", lines=[stream])])
    return Profile(source_map, found, 1e-3, runs)


def test_on_a_gpu_launches_add_up_to_calls_and_strays_count_as_unnamed():
    first, second = (kernel.name for kernel in compiled(transformer).kernels()[:2])
    run = [*[{"hlo_op": first}] * 3, {"name": f"onnx[/layer.0,hlo_op={second},id=1"}]
    run += [{}, {"prefix": "", "hlo_module": "jit_other", "hlo_op": first}]
    profile = gpu_profile(transformer, run * 2, runs=2)
    assert {k.name: (round(k.seconds * 1e6), k.calls) for k in profile.kernels} == {
        first: (3, 1),
        second: (1, 1),
        "unmatched/launch": (1, 1),
        f"unmatched/jit_other/{first}": (1, 1),
    }
    assert profile.named_fraction == pytest.approx(4 / 6)


def test_on_a_gpu_a_loop_spans_nothing_and_its_title_hides_no_kernel():
    (dot,) = [kernel for kernel in compiled(looping).kernels() if kernel.kind == "dot"]
    step = [
        {"name": f"onnx[/body,hlo_op={dot.name}", "hlo_op": dot.within},
        {"name": f"onnx[/loop,hlo_op={dot.within}", "hlo_op": dot.name},
        {"hlo_op": dot.within},
    ]
    profile = gpu_profile(looping, step * 5)
    found = {k.name: (round(k.seconds * 1e6), k.calls) for k in profile.kernels}
    assert found == {dot.name: (10, 5), dot.within: (5, 5)}


def test_exports(tmp_path):
    profile = measured(transformer)
    names = [kernel.name for kernel in profile.kernels]
    text = profile.to_json(tmp_path / "profile.json")
    assert (tmp_path / "profile.json").read_text() == text
    assert [kernel["name"] for kernel in json.loads(text)["kernels"]] == names
    rows = list(csv.DictReader(io.StringIO(profile.to_csv())))
    assert [tuple(json.loads(row["nodes"])) for row in rows] == [k.nodes for k in profile.kernels]
    slices = [e for e in json.loads(profile.to_perfetto())["traceEvents"] if e["ph"] == "X"]
    assert sum(e["dur"] for e in slices) == pytest.approx(
        profile.total_seconds * 1e6 * profile.runs
    )
