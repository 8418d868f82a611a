"""The tuner's search, under a clock that only the programs move."""

import itertools

import numpy as np
import onnx
import pytest

import jaxgraph
from jaxgraph.cli import main
from jaxgraph.program import compile_program
from jaxgraph.serving.held import Step
from jaxgraph.serving.runner import Runner
from jaxgraph.tuning import alternatives
from jaxgraph.tuning import search as tuning
from jaxgraph.tuning.alternatives import Alternative
from jaxgraph.util import processor
from tests.graphs import compilations
from tests.state import decoders
from tests.support import assert_same, floats, ops, oracle, parse, reference_session

MODEL = parse("g (float[n, 400] x) => (y) { [dense] y = MatMul(x, w) }", w=floats(400, 400) / 20)
FEED = {"x": floats(2, 400)}


@pytest.fixture
def now(monkeypatch):
    seconds = [0.0]
    monkeypatch.setattr(tuning, "clock", lambda: seconds[0])
    return seconds


def search(now, factors, deadline=1000, jitter=(1,), outputs=None):
    """Each alternative multiplies the time by its factor. One of None fails."""
    noise = itertools.cycle(jitter)

    def program(chosen):
        if None in (own := [factors[each.name] for each in chosen]):
            raise jaxgraph.Error("XLA refuses\nat length")

        def call():
            now[0] += np.prod(own) * next(noise)
            return {
                "y": (outputs or {}).get(chosen[-1].name if chosen else "", np.ones(3, np.float32))
            }

        return call

    return {
        x.name: x for x in tuning.search(list(map(Alternative, factors)), program, deadline, 1e-4)
    }


def kept(trials):
    return [name for name, trial in trials.items() if trial.is_kept]


def test_winners_add_up_and_losers_go(now):
    trials = search(now, {"a": 0.8, "b": 1.3, "c": 0.995, "d": 0.5})
    assert kept(trials) == ["a", "d"]
    assert str(trials["a"]) == "kept, a: 20.0% less time (± 1.0%)"
    assert str(trials["b"]) == "dropped, b: 30.0% more time (± 1.0%)"
    assert trials["d"].gain == pytest.approx(0.5)


def test_a_gain_within_the_noise_is_not_kept(now):
    jitter = np.random.default_rng(0).lognormal(0, 0.3, 999)
    assert kept(search(now, {"small": 0.97, "large": 0.5}, 100, jitter)) == ["large"]


def test_going_first_is_no_advantage(now):
    assert not kept(search(now, {"same": 1}, jitter=(0.7, 1)))


def test_what_fails_or_differs_is_dropped_with_a_note(now):
    outputs = {"wrong": np.float32([1, 1.01, 1]), "nan": np.float32([1, np.nan, 1])}
    trials = search(now, {"broken": None, "wrong": 0.1, "nan": 0.1, "good": 0.9}, outputs=outputs)
    assert kept(trials) == ["good"]
    assert str(trials["broken"]) == "dropped, broken: it failed: XLA refuses"
    assert trials["wrong"].note == trials["nan"].note == "its output 'y' differs"


def test_the_budget(now):
    trials = search(now, dict.fromkeys("abcdef", 1.0), deadline=30)
    assert [each.gain is None for each in trials.values()] == [False, False, *[True] * 4]
    assert "no time left" in str(trials["f"])


@pytest.fixture
def streaming_is_slow(now, monkeypatch):
    run = Runner.run

    def timed(self, *arguments):
        now[0] += 0.01 if "stream_weight" in self.options.rules.disable else 0.02
        return run(self, *arguments)

    monkeypatch.setattr(Runner, "run", timed)


def test_a_tuned_program_says_why_and_is_repeatable(streaming_is_slow, tmp_path, capsys):
    onnx.save(MODEL, path := tmp_path / "m.onnx")
    main_arguments = [str(path), "--dim", "n=2", "--cache-dir", str(tmp_path / "cache")]
    with pytest.raises(SystemExit, match="0"):
        main(["tune", *main_arguments])
    margin = "kept, without stream_weight: 50.0% less time"
    assert margin in capsys.readouterr().out
    model = jaxgraph.load(path, cache_dir=tmp_path / "cache")
    with compilations() as seen:
        program = model.compile({"x": [2, 400]}, tune=True)
        assert_same(model.run(FEED, tune=True), oracle(MODEL, FEED))
    assert not seen
    assert ops(program) == ["matmul"]
    assert [trial.gain for trial in program.tuning] == pytest.approx([0.5, 0, 0, 0])
    assert margin in str(program.explain("dense"))
    assert margin in str(model.diagnose(FEED, tune=True))


@pytest.mark.parametrize(
    ("own", "name", "columns"),
    [
        (processor.Processor(), "with rows padded to 16", 16),
        (processor.Processor((16,)), "with rows padded to 8", 8),
        (processor.Processor((16,), 1 << 30), "with small models streamed", 16),
    ],
)
def test_it_tries_the_defaults_of_other_processors(own, name, columns, now, monkeypatch):
    run = Runner.run

    def timed(self, *arguments):
        now[0] += 0.02 if self.options.cpu == own else 0.01
        return run(self, *arguments)

    monkeypatch.setattr(processor, "host", lambda: own)
    monkeypatch.setattr(Runner, "run", timed)
    program = jaxgraph.load(MODEL).compile({"x": [6, 400]}, tune=True)
    assert [trial.name for trial in program.tuning if trial.is_kept] == [name]
    assert f"f32[400,{columns}]" in program.hlo()


@pytest.mark.gpu_compiler
def test_xla_takes_a_gpus_alternatives():
    text = "g (float[1, 8, 9, 9] x) => (y) { c = Conv(x, k)  d = Conv(c, k)  y = MatMul(d, w) }"
    compiler = jaxgraph.load(parse(text, k=floats(8, 8, 3, 3), w=floats(5, 5)))._compiler
    options = compiler.options({"target": "h100"})
    for each in alternatives.alternatives(options):
        options = each.applied(options)
    assert "__cudnn$conv" in compile_program(compiler, {}, {}, options)[0].first.executable.hlo


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda model: model.compile(FEED, tune="yes"), "a number of seconds"),
        (lambda model: model.compile(FEED, tune=-1), "a number of seconds"),
        (lambda model: model.to_jax(tune=True), "takes no tune"),
        (lambda model: model.verify(FEED, tune=True), "takes no tune"),
        (lambda model: model.with_state({"x": "y"}, tune=True), "needs the dims"),
    ],
)
def test_refusals(call, complaint):
    with pytest.raises(jaxgraph.Error, match=complaint):
        call(jaxgraph.load(MODEL))


def test_a_step_is_timed_with_its_state_held(now, monkeypatch):
    launch = Step._launch

    def timed(self, *arguments):
        now[0] += 0.01 if self.compilation.stages.options.xla else 0.02
        return launch(self, *arguments)

    monkeypatch.setattr(Step, "_launch", timed)
    model = jaxgraph.load(proto := decoders.built())
    dims = {"batch": 1, "new": 1, "past": 9, "head_size": decoders.SIZE}
    decoder = model.with_state(decoders.STATE, dims=dims, tune=True)
    assert "kept, with 512-bit vectors: 50.0% less time" in str(decoder.explain("MatMul#7"))
    expected = decoders.FeedingBack(reference_session(proto), decoders.empty_cache(1))
    for inputs in decoders.steps(proto, np.ones((1, 4)), [1]):
        assert_same(decoder.run(inputs), expected(inputs))
