"""Print the results, and whether they meet the project's goals."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.on_gpu.cases import DECODERS, PEERS, Case, Result

# Rounding adds up over a decoder's 32 layers: PyTorch's own error is 0.008 in float16, and 0.08
# with its int4 kernel, which computes in bfloat16.
TOLERANCE = {"bfloat16": 0.05, "tf32": 0.01, "float16": 0.02, "int4": 0.02}
PYTORCH_TOLERANCE = TOLERANCE | {"int4": 0.2}
MAX_RATIO, MIN_BANDWIDTH_SHARE, MIN_INT4_SPEEDUP = 0.9, 0.6, 2

HEADER = (
    "Median milliseconds a call, query or token. The ratio is jaxgraph's over torch.compile's.\n"
    "With a *, jaxgraph's program is tuned.\n"
    f"{'network':<11}{'precision':<10}batch{''.join(f'{x:>10}' for x in PEERS)}  ratio  errors"
)


def wrong_peers(case: Case, result: Result) -> list[str]:
    bounds = {peer: TOLERANCE if peer == "jaxgraph" else PYTORCH_TOLERANCE for peer in PEERS}
    return [peer for peer in PEERS if not result.errors[peer] <= bounds[peer][case.precision]]


def rows(case: Case, result: Result) -> Iterator[str]:
    times = "".join(f"{result.seconds[peer] * 1e3:>10.3f}" for peer in PEERS)
    errors = " ".join(f"{result.errors[peer]:.0e}" for peer in PEERS)
    verdict = f"  WRONG: {', '.join(wrong)}" if (wrong := wrong_peers(case, result)) else ""
    yield f"{case}{times}{_ratio(result):>7.2f}  {errors}{verdict}"
    if result.bandwidth:
        yield f"{'  tokens a second':<26}" + "".join(
            f"{1 / result.seconds[x]:>10.0f}" for x in PEERS
        )
        shares = "".join(f"{_bandwidth_share(result, peer):>10.0%}" for peer in PEERS)
        yield f"{f'  of {result.bandwidth / 1e9:,.0f} GB/s in a copy':<26}{shares}"


def goals(cases: Sequence[Case], results: Mapping[Case, Result]) -> dict[str, str]:
    """Each goal's verdict. Neither a tuned case counts, nor one with a wrong output."""
    right = {case: result for case, result in results.items() if not wrong_peers(case, result)}
    verdicts = {}
    for name in (*DECODERS, "bert", "resnet50"):
        planned = [right.get(case) for case in cases if case.network == name and not case.tune]
        verdicts[f"{name} takes at most {MAX_RATIO} of torch.compile's time"] = _ratio_goal(planned)
    goal = f"llama-8b in float16 reaches {MIN_BANDWIDTH_SHARE:.0%} of the copy bandwidth"
    result = right.get(Case("float16", 1, "llama-8b"))
    verdicts[goal] = _at_least(MIN_BANDWIDTH_SHARE, result and _bandwidth_share(result, "jaxgraph"))
    for name in DECODERS:
        goal = f"{name} in int4 is at least {MIN_INT4_SPEEDUP} times as fast as in float16"
        half, int4 = (right.get(Case(precision, 1, name)) for precision in ("float16", "int4"))
        speedup = half and int4 and half.seconds["jaxgraph"] / int4.seconds["jaxgraph"]
        verdicts[goal] = _at_least(MIN_INT4_SPEEDUP, speedup)
    return verdicts


def _ratio_goal(planned: Sequence[Result | None]) -> str:
    if not (ratios := [_ratio(result) for result in planned if result]):
        return "not measured"
    met = "met" if all(planned) else "met so far"
    verdict = met if max(ratios) <= MAX_RATIO else "MISSED"
    return f"{verdict} (at worst {max(ratios):.2f}, in {len(ratios)} of {len(planned)} cases)"


def _at_least(goal: float, figure: float | None) -> str:
    if figure is None:
        return "not measured"
    return f"{'met' if figure >= goal else 'MISSED'} ({figure:.2f})"


def _ratio(result: Result) -> float:
    return result.seconds["jaxgraph"] / result.seconds["compiled"]


def _bandwidth_share(result: Result, peer: str) -> float:
    return result.bytes_per_token / result.seconds[peer] / result.bandwidth
