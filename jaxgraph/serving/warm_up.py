"""Has XLA compile the whole programs of many signatures, several at a time."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import TypeVar

from jaxgraph.compiler.plan import Call, CallPlan
from jaxgraph.errors import Error
from jaxgraph.util import ahead, progress

_Types = TypeVar("_Types")


def compile_in_parallel(
    signatures: Sequence[_Types], lowered: Callable[[_Types], Call | None]
) -> tuple[list[tuple[_Types, Call]], set[CallPlan]]:
    """The signatures that the model takes, with their calls, and the plans that XLA refused.

    This thread makes the plans, in order, so they are the same whatever the others do.
    """
    calls, refused = list[tuple[_Types, Call]](), set[CallPlan]()
    pending, threads = collections.deque[CallPlan](), ahead.thread_count()

    def finish(plan: CallPlan) -> None:
        try:
            plan.stage.executable.compile()
        except Error:
            refused.add(plan)

    with progress.counting("warming up", len(signatures)) as show, ahead.queue(threads) as add:
        for done, types in enumerate(signatures):
            show(done, "")
            if (call := lowered(types)) is None:
                continue
            calls.append((types, call))
            plan, executable = call.plan, call.plan.stage.executable
            if not (plan.stage.is_empty or executable.is_compiled or plan in {*pending, *refused}):
                pending.append(plan)
                add(executable.compile)
            if len(pending) > threads:
                finish(pending.popleft())
        for plan in pending:
            finish(plan)
    return calls, refused
