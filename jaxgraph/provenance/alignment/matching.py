"""Finds, for each op of an optimized module, the ops of the plan whose work it does.

A recorded name narrows the candidates to one scope, if that scope can explain the opcode at all:
XLA often labels what it creates with the name of a neighbour. Without a usable name, the
candidates are what the plan does next to the op's operands, starting from the parameters, which
never lose their identity.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from jaxgraph.provenance.alignment.plan import Plan
from jaxgraph.provenance.hlo.dataflow import Op, unique
from jaxgraph.provenance.hlo.opcodes import (
    CONTRACTIONS,
    CONTROL,
    HEAVY,
    MOVES,
    epilogue,
    may_compute,
)

Matches = dict[Op, tuple[Op, ...]]
_IsShare = Callable[[int, int], bool]


def align(ops: list[Op], plan: Plan, is_share: _IsShare) -> Matches:
    """Matches ops to the plan. `is_share` compares one device's size with the whole tensor's."""
    return _Alignment(ops, plan, is_share).run()


class _Alignment:
    def __init__(self, ops: list[Op], plan: Plan, is_share: _IsShare) -> None:
        self._ops, self._plan, self._is_share = ops, plan, is_share
        self._named = {op: self._candidates_by_name(op) for op in ops if op.tokens}
        self._recorded = {planned for found in self._named.values() for planned in found}
        self._matches: Matches = defaultdict(tuple)
        # What an op's result stands for in the plan: its match, or else what its operands do.
        self._carries: Matches = {}

    def run(self) -> Matches:
        computing = [op for op in self._ops if op.computes]
        for op in computing:
            self._matches[op] = self._match_forwards(op)
            self._carries[op] = self._matches[op] or self._upstream(op)
        for op in reversed(computing):
            self._matches[op] = self._matches[op] or self._match_backwards(op)
        for op in self._ops:
            if op.opcode in MOVES:
                self._matches[op] = self._match_move(op)
        self._place_leftovers()
        return self._matches

    def _candidates_by_name(self, op: Op) -> tuple[Op, ...]:
        def explains(planned: Op) -> bool:
            if may_compute(op.opcode, planned.opcode):
                return True
            is_expansion = op.primitive == planned.primitive and op.computes and planned.computes
            # A MatMul's name on an add, or another op's on a dot, is only a label.
            return is_expansion and not {op.opcode, planned.opcode} & {*HEAVY, "iota"}

        scope = (each for token in op.tokens for each in self._plan.by_token.get(token, ()))
        return unique(filter(explains, scope))

    def _upstream(self, op: Op) -> tuple[Op, ...]:
        return unique(each for source in op.sources for each in self._carries[source])

    def _downstream(self, op: Op) -> tuple[Op, ...]:
        return unique(each for consumer in op.consumers for each in self._matches[consumer])

    def _match_forwards(self, op: Op) -> tuple[Op, ...]:
        if op.opcode in ("parameter", "output"):
            port = self._plan.ports.get((op.opcode, op.primitive))
            return (port,) if port else ()
        upstream = self._upstream(op)
        candidates = self._named.get(op, ())
        if not candidates and op.owner is not None:
            expanded = self._matches[op.owner]
            if expanded and expanded[0].opcode not in CONTROL:  # a loop of XLA's own making
                return expanded
        candidates = candidates or self._candidates_by_dataflow(op, upstream)
        if not candidates:
            return ()
        best = max(candidates, key=lambda planned: self._score(op, planned))
        if op.opcode in HEAVY:
            return self._with_epilogue(op, self._with_merged(best, upstream), upstream)
        if best.opcode in HEAVY and best in upstream:
            return self._share_of_merged(op, best)
        return self._with_contracted(op, best)

    def _candidates_by_dataflow(self, op: Op, upstream: tuple[Op, ...]) -> tuple[Op, ...]:
        following = unique(each for planned in upstream for each in planned.consumers)
        found = [each for each in following if may_compute(op.opcode, each.opcode)]
        if not found:  # XLA may have deleted an op in between, or swapped two
            beyond = unique(each for planned in following for each in planned.consumers)
            found = [each for each in beyond if op.opcode == each.opcode]
        # It may be a further piece of what its operand began, as the sum after a split dot is.
        begun = [each for each in upstream if may_compute(op.opcode, each.opcode)]
        return tuple(found if op.opcode in HEAVY else found + begun)

    def _score(self, op: Op, planned: Op) -> float:
        """How well the two agree in themselves, in their operands and in their consumers."""
        score = 2.0 * (op.opcode == planned.opcode) + self._is_share(op.size, planned.size)
        score += 2 * (op.primitive == planned.primitive) - (planned in self._recorded)
        sources = set(planned.sources)
        for source in op.sources:
            carried = self._carries[source]
            score += 3 if not sources.isdisjoint(carried) else 0 if planned in carried else -2
        return score - abs(len(op.sources) - len(sources)) + self._lookahead(op, planned)

    def _lookahead(self, op: Op, planned: Op) -> float:
        """The evidence that `planned` feeds what `op` feeds: names, weights, and opcodes."""
        score = 0.0
        for consumer in op.consumers:
            weights = {each.primitive for each in consumer.sources if each.opcode == "parameter"}
            for follower in planned.consumers:
                is_named = not set(consumer.tokens).isdisjoint(follower.tokens)
                is_anchored = any(
                    each.opcode == "parameter" and each.primitive in weights
                    for each in follower.sources
                )
                is_alike = may_compute(consumer.opcode, follower.opcode)
                score = max(score, 3 * (is_named or is_anchored) + is_alike)
        return score

    def _with_contracted(self, op: Op, planned: Op) -> tuple[Op, ...]:
        """The match, and a neighbour if the op does both: a clamp is a maximum and a minimum."""
        if op.opcode == planned.opcode:
            return (planned,)
        pairs = [(each, planned) for each in planned.sources] + [
            (planned, each) for each in planned.consumers
        ]
        for first, second in pairs:
            is_chain = first.consumers == (second,) and second.sources == (first,)
            if is_chain and (first.opcode, second.opcode) in CONTRACTIONS.get(op.opcode, ()):
                return first, second
        return (planned,)

    def _with_merged(self, planned: Op, upstream: tuple[Op, ...]) -> tuple[Op, ...]:
        """The match, and the dots that XLA merged with it because they share an operand."""
        available = set(upstream)
        unexplained = available.difference(planned.sources)
        siblings = (each for source in planned.sources for each in source.consumers)
        merged = [
            each
            for each in siblings
            if each.opcode == planned.opcode
            and available.issuperset(each.sources)
            and not unexplained.isdisjoint(each.sources)
            and each not in self._recorded
        ]
        return unique([planned, *merged])

    def _share_of_merged(self, op: Op, planned: Op) -> tuple[Op, ...]:
        """The parts of a merged dot that this op finishes. XLA always names it after the first."""
        group = next(self._carries[each] for each in op.sources if planned in self._carries[each])
        dots = [each for each in group if each.opcode in HEAVY]
        scores = [self._lookahead(op, each) for each in dots]
        return tuple(each for each, score in zip(dots, scores, strict=True) if score == max(scores))

    def _with_epilogue(
        self, op: Op, matched: tuple[Op, ...], upstream: tuple[Op, ...]
    ) -> tuple[Op, ...]:
        """The match, and the bias and activation that a library call applies after it."""
        if op.instruction is None or op.instruction.opcode != "custom-call":
            return matched
        absorbed, allowed = list(matched), epilogue(op.instruction)
        spare = set(upstream).difference(source for each in matched for source in each.sources)
        for done in absorbed:
            for each in done.consumers:
                outside = set(each.sources).difference(absorbed)
                is_bias = bool(outside) and outside <= spare and each.opcode in ("add", "multiply")
                is_activation = not outside and each.opcode in allowed
                if (
                    each not in absorbed
                    and each not in self._recorded
                    and (is_bias or is_activation)
                ):
                    absorbed.append(each)
        return tuple(absorbed)

    def _match_backwards(self, op: Op) -> tuple[Op, ...]:
        downstream = self._downstream(op)
        preceding = [source for planned in downstream for source in planned.sources]
        candidates = [each for each in preceding if op.opcode == each.opcode]
        if not candidates and op.opcode not in HEAVY:  # the first piece of what its consumer ends
            candidates = [each for each in downstream if may_compute(op.opcode, each.opcode)]
        return (max(candidates, key=lambda each: self._score(op, each)),) if candidates else ()

    def _match_move(self, op: Op) -> tuple[Op, ...]:
        """The planned move with this opcode between the same two computations, or next to them."""
        upstream, downstream = set(self._upstream(op)), self._downstream(op)

        def likeness(move: Op) -> int:
            return self._is_share(op.size, move.size) + (not upstream.isdisjoint(move.sources))

        if named := self._named.get(op):  # a scope may have several, and share some with others
            return (max(named, key=likeness),)
        if op.opcode == "copy":  # without a name, a copy is XLA's own
            return ()
        searches = (
            (downstream, upstream),
            (self._upstream(op), None),
            ([each for planned in downstream for each in planned.consumers], set(downstream)),
        )
        for ends, starts in searches:
            found = [
                move
                for move in _moves_into(ends)
                if move.opcode == op.opcode and self._is_share(op.size, move.size)
                if not starts or not starts.isdisjoint(move.sources)
                if starts is upstream or move not in self._recorded
            ]
            if found:
                return (min(found, key=lambda move: move in self._recorded),)
        return ()

    def _place_leftovers(self) -> None:
        """Gives unmatched planned work to a similar op before it, or else to a neighbour."""
        doers: dict[Op, list[Op]] = defaultdict(list)
        for op, matched in self._matches.items():
            for planned in matched if op.kernels else ():
                doers[planned].append(op)
        placed = {token for planned in doers for token in planned.tokens}
        leftovers = [
            planned
            for planned in self._plan.ops
            if planned not in doers and not planned.is_constant
            if planned.opcode in HEAVY
            or any(
                self._plan.idle_fates[t] == "unknown" and t not in placed for t in planned.tokens
            )
        ]
        for planned in leftovers:  # two multiplications by constants become one, say
            before = (op for each in planned.sources for op in doers.get(each, ()))
            if planned.opcode not in HEAVY and len(planned.sources) == 1:
                doers[planned] = [op for op in before if may_compute(op.opcode, planned.opcode)]
        for order, side in ((reversed(leftovers), "consumers"), (leftovers, "sources")):
            for planned in (each for each in order if not doers.get(each)):
                neighbours = getattr(planned, side)
                doers[planned] = next((doers[each] for each in neighbours if doers.get(each)), [])
        for planned in leftovers:
            for op in doers[planned]:
                self._matches[op] += (planned,)


def _moves_into(ops: Iterable[Op]) -> list[Op]:
    moves: dict[Op, None] = {}
    stack = [input for op in ops for input in op.inputs]
    while stack:
        op = stack.pop()
        if not op.computes and op not in moves:
            moves[op] = None
            stack += op.inputs
    return list(moves)
