"""Looks inside programs, and takes the compiler's steps one at a time."""

import contextlib
import threading
from unittest import mock

import jax.monitoring
import numpy as np

import jaxgraph
from jaxgraph import ir
from jaxgraph.compiler.plan import CallPlan
from jaxgraph.converters.dialect import Dialect
from jaxgraph.converters.importing.frontier import Frontier, import_stage, type_of
from jaxgraph.converters.reading.files import read_model
from jaxgraph.rewrites import pipeline
from jaxgraph.runtime import targets
from jaxgraph.runtime.executable import Executable
from jaxgraph.runtime.weights import WeightStore
from tests.support import assert_same, oracle


def imported(model, feed):
    """The first stage's IR, before any rule. Compiles nothing."""
    types = {name: type_of(value) for name, value in feed.items()}
    graph = import_stage(Frontier.of(read_model(model).graph), types, {}, Dialect({})).graph
    ir.verify(graph)
    return graph


def execute(graph, feed):
    """The outputs of an imported graph, in order."""
    executable = Executable(graph, targets.resolve("cpu"), WeightStore())
    inputs = [feed[next(iter(value.tensors))] for value in graph.inputs]
    return [np.asarray(output) for output in executable(inputs, None)]


def work(graph):
    """Each node's op and sorted symbols, without the constants."""
    return [(node.op, sorted(node.symbols)) for node in graph.walk() if not node.is_constant]


def departures(graph):
    return {id: departure.reason for id, departure in graph.ledger.departures.items()}


def fired(graph):
    return [application.rule for application in graph.ledger.applications]


def declined(graph):
    return {decline.rule: decline.reason for decline in graph.ledger.declines}


def stages(program):
    """The graph of each stage that has been compiled."""
    graph = program.graph
    return [node.bodies[0] for node in graph if node.op == "stage"] or [graph]


def agree_on_all(model, *feeds, **options):
    """One program agrees with the oracle on each feed, and every stage keeps the invariants."""
    program = jaxgraph.load(model).compile(feeds[0], **options)
    for feed in feeds:
        assert_same(program.run(feed), oracle(model, feed))
        for graph in stages(program):
            ir.verify(graph)
    return program


def wait_for_helpers():
    """For the threads that compile ahead of need, which an earlier test may have left."""
    for thread in threading.enumerate():
        if thread.name == "jaxgraph":
            thread.join()


@contextlib.contextmanager
def compilations():
    """A list that gains the function's name for each compilation by XLA."""
    seen = []

    def listener(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details["fun_name"])

    wait_for_helpers()
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
        wait_for_helpers()
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@contextlib.contextmanager
def programs():
    """A list that gains each stage that gets a plan, in however many regions it is compiled."""
    seen, make = [], CallPlan.__init__

    def noted(plan, stage, *others):
        seen.extend([] if stage.is_empty else [stage])
        make(plan, stage, *others)

    with mock.patch.object(CallPlan, "__init__", noted):
        yield seen


def rules_of(name):
    """The rules that a pass has for every target."""
    (found,) = (each for each in pipeline.PASSES if each.name == name)
    return [rule for rule, conditions in found.conditioned() if not conditions]
