import csv
import functools
import io
import json
from types import SimpleNamespace

import pytest

import jaxgraph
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
def test_the_gpu_is_profiled_without_command_buffers_but_with_the_same_kernels():
    program = compiled(transformer, "h100")
    unbuffered = program._compilation.first.executable.for_profiling()
    assert "%command_buffer" not in unbuffered.hlo
    assert program._compilation.source_map((unbuffered,)).kernels() == program.kernels()
    with pytest.raises(jaxgraph.Error, match="only compiles"):
        program.profile(transformer()[1])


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
