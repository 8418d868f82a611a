"""The options that every command on a model shares: its inputs, its limits, how it is compiled."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import jaxgraph
from jaxgraph.cli.console import notice
from jaxgraph.errors import Error
from jaxgraph.util import atomic

if TYPE_CHECKING:
    from jaxgraph import Program
    from jaxgraph.compiler.driver import Compiler
    from jaxgraph.serving.runner import Runner
    from jaxgraph.tuning.trial import Trial

_inputs = functools.partial(Option, rich_help_panel="Inputs", show_default=False)
_compiling = functools.partial(Option, rich_help_panel="Compiling", show_default=False)
_limits = functools.partial(Option, rich_help_panel="Limits", show_default=False, min=0)


@dataclass(frozen=True)
class Settings:
    input: Annotated[
        list[str] | None,
        _inputs(
            "--input", "-i", metavar="[NAME=]FILE", help="An .npz or .npy file. Default: random."
        ),
    ] = None
    dim: Annotated[
        list[str] | None,
        _inputs(metavar="NAME=SIZE", help="A size, or a range such as 1:512. Default: 1."),
    ] = None
    shape: Annotated[
        list[str] | None, _inputs(metavar="NAME=1,3,224", help="The shape of a random input.")
    ] = None
    seed: Annotated[int, _inputs(min=0, help="For random inputs and random ops. Default: 0.")] = 0
    target: Annotated[
        str | None, _compiling(help="cpu or gpu; or h100 or a100, which only compile.")
    ] = None
    precision: Annotated[
        str | None,
        _compiling(help="bfloat16 or float16; or highest, the model's own arithmetic."),
    ] = None
    keep_float32: Annotated[
        list[str] | None,
        _compiling(metavar="NODE", help="An id or a glob that half precision leaves alone."),
    ] = None
    optimize: Annotated[bool, _compiling(help="Run the rewrites. Default: yes.")] = True
    disable: Annotated[list[str] | None, _compiling(metavar="RULE", help="Skip a rule.")] = None
    strict: Annotated[bool, _compiling("--strict", help="Refuse the onnx.reference fall-back.")] = (
        False
    )
    tune: Annotated[
        bool, _compiling("--tune", help="Keep the alternatives that are fastest here.")
    ] = False
    cache_dir: Annotated[
        Path | None, _compiling(help="Keep compiled programs and tuning in this folder.")
    ] = None
    dump_to: Annotated[Path | None, _compiling(help="Write XLA's dump to this folder.")] = None
    dump_passes: Annotated[bool, _compiling("--dump-passes", help="Dump after each pass.")] = False
    max_nodes: Annotated[int | None, _limits(help="After inlining. Default: 1000000.")] = None
    max_nesting: Annotated[int | None, _limits(help="Of subgraphs and calls. Default: 64.")] = None
    max_bytes: Annotated[int | None, _limits(help="Of one tensor or buffer. Default: 256 GiB.")] = (
        None
    )

    def refuse(self, subject: str, *names: str) -> None:
        """Raises if one of these options is given, since `subject` would ignore it."""
        for name in (name for name in names if getattr(self, name) != getattr(Settings, name)):
            flag = "no-optimize" if name == "optimize" else name.replace("_", "-")
            raise Error(f"--{flag} does not apply to {subject}")

    def load(self, path: Path, *outputs: Path | None) -> Compiler:
        """`outputs` are the files that the command will write."""
        from jaxgraph.compiler.driver import Compiler

        given = {"nodes": self.max_nodes, "nesting": self.max_nesting, "bytes": self.max_bytes}
        limits = {name: value for name, value in given.items() if value is not None}
        compiler = Compiler(path, limits=jaxgraph.Limits(**limits), cache_dir=self.cache_dir)
        compiler.source.files.spare(*outputs)
        return compiler

    @property
    def options(self) -> dict[str, Any]:
        names = (
            "target",
            "precision",
            "optimize",
            "strict",
            "seed",
            "dump_to",
            "dump_passes",
            "tune",
        )
        lists = {"disable": self.disable or (), "keep_float32": self.keep_float32 or ()}
        return {name: getattr(self, name) for name in names} | lists

    @property
    def dims(self) -> dict[str, int | range]:
        return {name: _sizes(text, name) for name, text in _pairs(self.dim, "--dim")}

    @property
    def input_files(self) -> list[Path]:
        """Both readings of each `[NAME=]FILE`."""
        items = self.input or ()
        return [Path(file) for item in items for file in (item, item.partition("=")[2]) if file]

    def check_outputs(self, outputs: Iterable[Path | None], model: Path) -> None:
        """Checks the files that a command is to write, before it spends any time."""
        paths = [path for path in outputs if path is not None]
        spare(paths, [model, *self.input_files])
        for index, path in enumerate(paths):
            atomic.require_writable(path)
            if os.path.realpath(path) in map(os.path.realpath, paths[:index]):
                raise Error(f"{path} is given for two outputs")

    def given(self, compiler: Compiler) -> dict[str, Any]:
        """The arrays and shapes on the command line."""
        shapes = {
            name: tuple(_integer(size, name) for size in sizes.replace("x", ",").split(",") if size)
            for name, sizes in _pairs(self.shape, "--shape")
        }
        given: dict[str, Any] = dict(shapes)
        for item in self.input or ():
            is_named = "=" in item and not os.path.exists(item)
            name, _, file = item.partition("=") if is_named else ("", "", item)
            arrays = _read_arrays(Path(file), name, list(compiler.interface.required))
            for key in sorted(arrays.keys() & shapes.keys()):
                if (shape := arrays[key].shape) != shapes[key]:
                    raise Error(f"--shape does not fit {key!r} in {file}, which is {list(shape)}")
            given |= arrays
        return given

    def feed(self, compiler: Compiler) -> dict[str, Any]:
        from jaxgraph.compiler import examples

        compiler.require_support()
        given = self.given(compiler)
        if self.input and not self.shape:
            compiler.interface.accept(given)  # real data is never mixed with random data unasked
        sizes = compiler.example_sizes(given, self.dims, compiler.options({}))
        model = compiler.source.graph, compiler.dialect
        inputs, assumed = examples.complete(
            compiler.interface, given, sizes, self.seed, model=model
        )
        if assumed:
            notice(f"note: taken to be 1: {', '.join(assumed)}. Set them with --dim or --shape.")
        return inputs

    def compile(self, path: Path, *outputs: Path | None) -> tuple[Program, dict[str, Any]]:
        runner, trials, feed = self._compiled(self.load(path, *outputs), is_lazy=False)
        return jaxgraph.Program(runner, trials), feed

    def compile_whole(self, path: Path, *outputs: Path | None, is_lazy: bool = False) -> Program:
        """With all of its stages, which takes a run if there are several."""
        compiler = self.load(path, *outputs)
        runner, trials, feed = self._compiled(compiler, is_lazy and not self.dump_to)
        if not runner.options.target.can_run:
            notice("note: compiled without autotuning, so a real card may pick other kernels.")
        elif not runner.first.is_last:
            runner.run(feed)
        return jaxgraph.Program(runner, trials)

    def _compiled(
        self, compiler: Compiler, is_lazy: bool
    ) -> tuple[Runner, tuple[Trial, ...], dict[str, Any]]:
        from jaxgraph.program import compile_program

        feed, options = self.feed(compiler), compiler.options(self.options)
        return *compile_program(compiler, feed, self.dims, options, is_lazy), feed


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Spread a command's `settings` parameter into one option for each field."""
    own = inspect.signature(command, eval_str=True).parameters
    shared = inspect.signature(Settings, eval_str=True).parameters

    @functools.wraps(command)
    def spread(**arguments: Any) -> None:
        settings = Settings(**{name: arguments.pop(name) for name in shared})
        command(**arguments, settings=settings)

    parameters = [*(each for each in own.values() if each.name != "settings"), *shared.values()]
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {each.name: each.annotation for each in parameters}
    return spread


def _pairs(items: list[str] | None, flag: str) -> list[tuple[str, str]]:
    pairs = [item.rpartition("=")[::2] for item in items or ()]
    for name, value in pairs:
        if not name:
            raise Error(f"{flag} takes NAME=VALUE, not {value!r}")
    return pairs


def _sizes(text: str, name: str) -> int | range:
    """A range includes its last size."""
    first, colon, last = text.partition(":")
    return range(_integer(first, name), _integer(last, name) + 1) if colon else _integer(text, name)


def _integer(text: str, name: str) -> int:
    if not text.strip().isdecimal():
        raise Error(f"the size of {name!r} must be a whole number, not {text!r}")
    return int(text)


def _read_arrays(path: Path, name: str, inputs: list[str]) -> dict[str, Any]:
    """An .npy file without a name is the model's only input, or the one that it is named after."""
    from jaxgraph.debug import archive

    content = archive.read(path)
    if isinstance(content, dict):
        if not name:
            return content
        if name not in content and len(content) != 1:
            raise Error(f"{path} has no array {name!r}, only {list(content)}")
        return {name: content.get(name, next(iter(content.values())))}
    name = name or (inputs[0] if len(inputs) == 1 else path.stem if path.stem in inputs else "")
    if not name:
        raise Error(f"say which input {path} is, as NAME={path}: the model takes {inputs}")
    return {name: content}


def spare(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """No output may be an input, under whatever name."""
    taken = {_identity(path) for path in inputs} - {None}
    for path in outputs:
        if _identity(path) in taken:
            raise Error(f"{path} is an input, which this command never overwrites")


def _identity(path: Path | None) -> tuple[int, int] | None:
    if path is None or not os.path.exists(path):
        return None
    status = path.stat()
    return status.st_dev, status.st_ino
