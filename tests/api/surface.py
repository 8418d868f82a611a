"""The public API and the command's flags, one fact a line.

`python -m tests.api.surface` adds the lines that are new to `snapshot.txt`, and never removes one.
"""

import enum
import functools
import inspect
import re
from pathlib import Path

import numpy as np
import typer

import jaxgraph
from jaxgraph import cli
from jaxgraph.cli import demo_network

SNAPSHOT = Path(__file__).with_name("snapshot.txt")


def results():
    """One of each kind of object that users get from us."""
    model = jaxgraph.load(demo_network.build())
    inputs = {"image": np.ones((1, 3, 32, 32), np.float32)}
    program = model.compile()
    node = next(node for node in program.graph if node.inputs)
    profile, dump, diagnosis = program.profile(inputs), program.dump(inputs), model.diagnose()
    diff = jaxgraph.diff(program, model.compile(optimize=False))
    comparison = jaxgraph.compare(model, model, inputs)
    return {
        "model": model,
        "program": program,
        "graph": program.graph,
        "node": node,
        "value": node.output,
        "type": node.output.type,
        "kernels": program.kernels(),
        "kernel": program.kernels()[0],
        "explanation": program.explain("stem/Relu"),
        "source_map": program.source_map(),
        "profile": profile,
        "profile.kernels[0]": profile.kernels[0],
        "dump": dump,
        "diagnosis": diagnosis,
        "verification": model.verify(inputs, reference="unoptimized"),
        "diff": diff,
        "comparison": comparison,
        "comparison.tensors[0]": comparison.tensors[0],
        "quantization": (quantization := model.quantize().quantization),
        "quantization.nodes[0]": quantization.nodes[0],
        "report": program.report(),
        "fn": model.to_jax()[0],
        "module": model.to_flax(),
        "stateful": model.with_state({"image": None}),
        "session": jaxgraph.InferenceSession(demo_network.build()),
        "trial": model.compile(tune=1e-9).tuning[0],
    }


def parameters(name, function):
    listed = inspect.signature(function).parameters.values()
    required = []
    for position, each in enumerate(each for each in listed if each.name != "self"):
        is_variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if each.default is each.empty and not is_variadic:
            required.append(each.name)
        place = f" at {position}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name} takes {each.replace(annotation=each.empty)}{place}"
    yield f"{name} requires ({', '.join(required)})"


def is_relaxed(line, lines):
    """Whether the line has gone only because a required parameter has gained a default."""
    if found := re.fullmatch(r"(.* requires )\((.*)\)", line):
        now = next((x.removeprefix(found[1]) for x in lines if x.startswith(found[1])), None)
        return now is not None and set(re.findall(r"\w+", now)) <= set(found[2].split(", "))
    found = re.fullmatch(r"(.* takes \w+)( at \d+|)", line)
    return bool(found) and any(x.startswith(f"{found[1]}=") and x.endswith(found[2]) for x in lines)


def members(name, item):
    ours = [each for each in type(item).__mro__ if each.__module__.startswith("jaxgraph")]
    names = {key for each in ours for key in vars(each)} | set(getattr(item, "__dict__", ()))
    for key in names:
        if key == "__call__" or not key.startswith("_"):
            member = inspect.getattr_static(item, key)
            if inspect.isfunction(member) or isinstance(member, classmethod):
                yield from parameters(f"{name}.{key}", getattr(item, key))
            else:
                yield f"{name}.{key}"


def exported():
    for module in (jaxgraph, jaxgraph.ir, jaxgraph.rewrites, jaxgraph.backend):
        for key in module.__all__:
            name, item = f"{module.__name__}.{key}", getattr(module, key)
            yield name
            is_made_by_us = key in (
                "StatefulProgram",
                "Model",
                "Program",
                "SourceMap",
                "Rule",
                "Node",
                "Value",
            )
            if isinstance(item, type) and issubclass(item, Exception):
                yield f"{name} is a {item.__base__.__name__}"
            elif not is_made_by_us and key != "Backend":
                yield from parameters(name, item)


def flags():
    root = typer.main.get_command(cli.app)
    for name, command in {"": root, **root.commands}.items():
        prefix = f"$ jaxgraph {name}".rstrip()
        yield prefix
        for position, each in enumerate(command.params):
            state = "required" if each.required else f"default {each.default}"
            is_argument = each.param_type_name == "argument"
            for flag in [f"<{position}>"] if is_argument else each.opts + each.secondary_opts:
                yield f"{prefix} {flag}, {state}"
            for choice in type(each.default) if isinstance(each.default, enum.Enum) else ():
                yield f"{prefix} {each.name} may be {choice.value}"


@functools.cache
def current():
    found = [line for name, item in results().items() for line in members(name, item)]
    return {*found, *exported(), *flags()}


def stored():
    return set(SNAPSHOT.read_text("utf-8").splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(stored() | current())), "utf-8")
