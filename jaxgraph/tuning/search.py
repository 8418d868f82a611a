"""Times a program's alternatives on its device, and keeps those that win by more than the noise."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgraph.compiler import examples
from jaxgraph.compiler.compilation import Compilation
from jaxgraph.compiler.driver import Compiler
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.signature import Signature
from jaxgraph.compiler.state_pairs import Pair
from jaxgraph.converters.importing.frontier import types_of
from jaxgraph.errors import Error
from jaxgraph.ir.types import TensorType, is_float
from jaxgraph.runtime.executable import KeySequence
from jaxgraph.serving.run import Caller
from jaxgraph.serving.runner import Runner
from jaxgraph.serving.state import State
from jaxgraph.tuning.alternatives import Alternative, alternatives
from jaxgraph.tuning.trial import Trial
from jaxgraph.util import progress

Call = Callable[[], Mapping[str, Any]]

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 100
_LEAST_NOISE = 0.01  # two compilations of one program differ by as much
# From a median absolute deviation to about 2.6 standard errors of the median, times √n.
_CONFIDENCE = 2.6 * 1.253 * 1.483

clock = time.perf_counter


class Tuned(NamedTuple):
    options: Options  # with the winners applied
    trials: tuple[Trial, ...] = ()


def tuned(
    compiler: Compiler,
    options: Options,
    inputs: Mapping[str, Any],
    signature: Signature | None = None,
    state: tuple[Pair, ...] = (),
) -> Tuned:
    """If the options ask for it, the tuner runs: once for them and a signature.

    It times `inputs`, and makes up those of the signature that are only shapes, or left out. With
    a `state` it times that step, with the tensors held.
    """
    if options.tune is None:
        return Tuned(options)

    def choose() -> Tuned:
        compiler.require_support(options)
        interface, types = compiler.interface, signature.types if signature else {}
        shapes = interface.shapes_among(inputs)
        given = {name: x for name, x in inputs.items() if name not in shapes}
        shapes = {name: type.shape for name, type in types.items() if isinstance(type, TensorType)}
        feed = interface.accept(examples.complete(interface, shapes | given)[0])
        return _tune(compiler, options, feed, state)

    return compiler.tunings.get(
        (options, state, signature and tuple(signature.types.items())), choose
    )


def _tune(
    compiler: Compiler, options: Options, inputs: Mapping[str, Any], state: tuple[Pair, ...]
) -> Tuned:
    assert options.tune is not None
    if not options.target.can_run or options.partitioning or options.dump:
        raise Error("tune needs one device that can run the model, and no dump_to")
    deadline, plain = clock() + options.tune, dataclasses.replace(options, tune=None)
    signature, cache = Signature(compiler.interface, types_of(inputs), {}), compiler.cache

    def runner(options: Options, **settings: Any) -> Runner:
        # All draw the same random numbers, and none of the user's series.
        stages = compiler.stages(options, KeySequence(0), state=state, **settings)
        made = Runner(
            compiler, options, Compilation(stages, compiler.interface), signature, not state
        )
        made.prepare()
        return made

    def call_of(runner: Runner) -> Call:
        if not state:
            return functools.partial(runner.run, inputs)
        again = (held := State(runner)).rehearsal(inputs)
        return lambda: held.returned(again(Caller()))

    first = runner(plain, is_lazy=True).first
    key = b"tuning" + first.executable.key + ascii(plain.rules.disable).encode()
    if cache and (stored := cache.read(key)):
        trials = [Trial(**each) for each in json.loads(stored)]
    else:

        def program(chosen: Sequence[Alternative]) -> Call:
            return call_of(runner(_applied(plain, chosen)))

        stages = [first]
        if not first.is_last:  # only a run shows the others
            call_of(whole := runner(plain, cache=cache))()
            stages = whole.compiled_stages()
        graphs = [stage.imported.graph for stage in stages]
        fired = {each.rule for graph in graphs for each in graph.ledger.applications}
        ops = {node.op for graph in graphs for node in graph.walk()}
        candidates = [x for x in alternatives(options) if x.changes(fired, ops)]
        trials = search(candidates, program, deadline, _tolerance(options))
        if cache:
            cache.write(key, json.dumps([vars(each) for each in trials]).encode())
    kept = {trial.name for trial in trials if trial.is_kept}
    chosen = [each for each in alternatives(options) if each.name in kept]
    return Tuned(_applied(plain, chosen), tuple(trials))


def _applied(options: Options, chosen: Sequence[Alternative]) -> Options:
    for each in chosen:
        options = each.applied(options)
    return options


def search(
    candidates: Sequence[Alternative],
    program: Callable[[Sequence[Alternative]], Call],
    deadline: float,
    tolerance: float,
) -> list[Trial]:
    """Tries each on top of the winners so far, with an equal share of the time that is left."""
    chosen, trials = list[Alternative](), []
    with progress.counting("tuning", len(candidates)) as begin:
        expected = (best := program(chosen))()
        for done, each in enumerate(candidates):
            begin(done, each.name)
            if (left := deadline - (now := clock())) <= 0:
                trials.append(Trial(each.name, note="there was no time left"))
                continue
            try:
                outputs = (rival := program([*chosen, each]))()
                if differing := _differing(outputs, expected, tolerance):
                    trials.append(Trial(each.name, note=f"its output {differing!r} differs"))
                    continue
                gain, noise = _race(best, rival, now + left / (len(candidates) - done))
            except (Error, jax.errors.JaxRuntimeError) as error:
                trials.append(
                    Trial(each.name, note=f"it failed: {str(error).splitlines()[0]:.200}")
                )
                continue
            trials.append(trial := Trial(each.name, gain, noise))
            if trial.is_kept:
                best, chosen = rival, [*chosen, each]
    return trials


def _race(best: Call, rival: Call, deadline: float) -> tuple[float, float]:
    """The share of the time that the rival saves, and its uncertainty. Each goes first in turn."""

    def seconds(call: Call) -> float:
        start = clock()
        call()
        return max(clock() - start, 1e-9)

    ratios: list[float] = []
    while True:
        first, second, third, fourth = map(seconds, (best, rival, rival, best))
        ratios.append(math.log(first * fourth / (second * third)) / 2)
        if len(ratios) >= _FEWEST_ROUNDS:
            middle = statistics.median(ratios)
            spread = statistics.median(abs(each - middle) for each in ratios)
            noise = max(_CONFIDENCE * spread / math.sqrt(len(ratios)), _LEAST_NOISE)
            is_clear = abs(middle) > 3 * noise or noise == _LEAST_NOISE
            if is_clear or len(ratios) >= _MOST_ROUNDS or clock() >= deadline:
                return 1 - math.exp(-middle), noise


def _tolerance(options: Options) -> float:
    """Of an output's largest element. A GPU's float32 dots round their operands to TF32."""
    if options.precision in ("bfloat16", "float16"):
        return 2e-2
    return 5e-3 if options.target.platform == "gpu" and not options.precision else 1e-4


def _differing(
    outputs: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float
) -> str | None:
    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        if np.shape(a) != np.shape(b) or not is_float(np.asarray(b).dtype):
            return np.array_equal(a, b)
        allowed = max(tolerance, 2e-2 if np.asarray(b).itemsize < 4 else 0)
        a, b = (np.asarray(each, np.float64) for each in (a, b))
        peak = np.abs(b[np.isfinite(b)]).max(initial=0)
        return np.allclose(a, b, rtol=0, atol=allowed * peak, equal_nan=True)

    for name, value in expected.items():
        ours, theirs = jax.tree.leaves(outputs[name]), jax.tree.leaves(value)
        if len(ours) != len(theirs) or not all(map(agree, ours, theirs)):
            return name
    return None
