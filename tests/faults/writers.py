"""Everything that writes a file, and the faults that it may meet, for a process of its own."""

import contextlib
import functools
import io
import os
import resource
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import onnx

import jaxgraph
from jaxgraph import cli
from jaxgraph.converters.export import saving
from tests.support import floats, parse

FEED = {"x": floats(4, 300)}


def set_up(folder):
    os.chdir(folder)
    model = parse("g (float[4,300] x) => (float[4,300] y) { [m] a = Mul(x, w) [erf] y = Erf(a) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(4, 300, seed=1), "w"))
    onnx.save(model, "model.onnx")
    jaxgraph.load("model.onnx").compile(dump_to="dump")
    Path("model.hlo").write_text(program().hlo())


@functools.cache
def program():
    return jaxgraph.load("model.onnx").compile()


@functools.cache
def profile():
    return program().profile(FEED)


@functools.cache
def mismatch():
    return jaxgraph.load("model.onnx", custom_ops={("", "Erf"): jnp.tanh}).verify(FEED)


def command(line, folder):
    """Runs the command, and raises its failure as the library would."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        try:
            cli.main([word.format(folder) for word in line.split()])
        except SystemExit as exit:
            if exit.code:
                failure = {2: jaxgraph.Error, 130: KeyboardInterrupt}[exit.code]
                raise failure(err.getvalue()) from None


def with_external_data(folder):
    with mock.patch.object(saving, "LARGEST_FILE", 1000):
        program().to_onnx(folder / "out.onnx")


WRITERS = {
    "source map": lambda folder: program().source_map().save(folder / "out"),
    "profile as JSON": lambda folder: profile().to_json(folder / "out"),
    "profile as CSV": lambda folder: profile().to_csv(folder / "out"),
    "profile for Perfetto": lambda folder: profile().to_perfetto(folder / "out"),
    "reproduction": lambda folder: mismatch().reproduce(folder / "out"),
    "model with external data": with_external_data,
    "write_weights": lambda folder: jaxgraph.write_weights(
        "model.onnx", {"w": np.ones((4, 300), "f4")}, folder / "out"
    ),
} | {
    line: functools.partial(command, line)
    for line in (
        "demo --save {}/out",
        "run model.onnx -o {}/out",
        "run model.onnx --dump-to {}",
        "kernels model.onnx --save {}/out",
        "dump model.onnx --save {}/out",
        "annotate model.hlo -o {}/out",
        "annotate dump -o {}/out/named",
        "report model.onnx -o {}/out",
        "optimize model.onnx -o {}/out",
    )
}


@contextlib.contextmanager
def full_disk(room):
    """The kernel refuses to write beyond that many bytes of any file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def write(name, folder):
    WRITERS[name](folder)


def write_to_a_full_disk(name, folder, room):
    with full_disk(room):
        write(name, folder)


def write_until_ctrl_c(name, folder):
    """Presses Ctrl-C just before the rename, up to which nothing may have changed."""
    with mock.patch.object(Path, "replace", side_effect=KeyboardInterrupt):
        write(name, folder)


def profile_on_a_full_disk():
    profile()  # for the other tests: after this, JAX 0.10's profiler does not start again
    with full_disk(10):
        program().profile(FEED)
