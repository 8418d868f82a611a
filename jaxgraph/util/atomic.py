"""Writes files so that Ctrl-C or a full disk leaves the old content, never half the new."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from jaxgraph.errors import Error

PathLike = str | os.PathLike[str]


def as_path(path: object) -> Path:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or "\0" in text:
        raise Error(f"expected a path, not {path!r:.100}")
    return Path(text)


@dataclass(frozen=True)
class ModelFiles:
    """The files that a model was read from, which nothing that is made of it may replace."""

    model: Path | None = None
    data: tuple[Path, ...] = ()

    def spare(self, *outputs: PathLike | None, may_be_model: bool = False) -> None:
        """Raises if an output is one of them, under whatever name."""
        for path in (as_path(each) for each in outputs if each is not None):
            if self.holds_data(path):
                raise Error(f"{path} is the model's external data, which jaxgraph never overwrites")
            if not may_be_model and self.is_model(path):
                raise Error(f"{path} is the model, which jaxgraph never overwrites with a result")

    def is_model(self, path: Path) -> bool:
        return self.model is not None and _is_same_file(path, self.model)

    def holds_data(self, path: Path) -> bool:
        return any(_is_same_file(path, file) for file in self.data)


def _is_same_file(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b)
    except OSError:
        return False


def require_writable(path: PathLike) -> None:
    """A rename would also replace a device, or a file that its owner has made read-only."""
    path = as_path(path)
    with _writing(path):
        if not path.exists():
            path = Path(os.path.realpath(path)).parent
            os.stat(path)
        elif not path.is_file():
            kind = "a folder" if path.is_dir() else "not a regular file"
            raise Error(f"cannot write {path}: it is {kind}")
        if not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block ends without an error."""
    with _staged(path) as partial, _created(partial, path) as file:
        yield file


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as file:
        file.write(encoded(text))


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def write_folder(folder: PathLike, files: Mapping[str, bytes]) -> None:
    """Files that belong together, by relative path. None is put in place until all are written."""
    paths = [as_path(folder) / name for name in files]
    with contextlib.ExitStack() as stack:
        for parent in dict.fromkeys(path.parent for path in paths):
            stack.enter_context(_folder(parent))
        for path, content in zip(paths, files.values(), strict=True):
            with _created(stack.enter_context(_staged(path)), path) as file:
                file.write(content)


@contextlib.contextmanager
def filling(folder: PathLike) -> Iterator[str]:
    """A folder for a writer that ignores its errors, as XLA does. Its files move to `folder`."""
    staging = Path(folder, _hidden_name())
    try:
        with _writing(folder):
            staging.mkdir()
            yield str(staging)
            files = sorted(path for path in staging.rglob("*") if path.is_file())
            # Whatever cut one of them short also refuses one more byte beyond the longest.
            with (staging / _hidden_name()).open("xb") as probe:
                probe.seek(max((path.stat().st_size for path in files), default=0))
                probe.write(b"\0")
            for path in files:
                target = Path(folder, path.relative_to(staging))
                target.parent.mkdir(parents=True, exist_ok=True)
                _copy_permissions(target, path)
                path.replace(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def make_folder(path: PathLike) -> str:
    """Returns its absolute path."""
    try:
        os.makedirs(as_path(path), exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {path}: {error.strerror}") from None
    return os.path.abspath(path)


@contextlib.contextmanager
def _folder(path: Path) -> Iterator[None]:
    """After an error, the folders that it made are gone again."""
    missing = [each for each in (path, *path.parents) if not os.path.lexists(each)]
    try:
        make_folder(path)
        yield
    except BaseException:
        for each in missing:
            with contextlib.suppress(OSError):
                each.rmdir()
        raise


@contextlib.contextmanager
def _staged(path: PathLike) -> Iterator[Path]:
    """A new name beside `path`, which is renamed to it unless the block fails."""
    require_writable(path)
    target = Path(os.path.realpath(path))
    partial = target.with_name(_hidden_name())
    try:
        yield partial
        with _writing(path):
            partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def _created(partial: Path, path: PathLike) -> Iterator[BinaryIO]:
    with _writing(path), partial.open("xb") as file:
        _copy_permissions(path, partial)  # first, so that private content is never exposed
        yield file
        file.flush()
        os.fsync(file.fileno())


def _copy_permissions(old: PathLike, new: Path) -> None:
    """As far as there is an old file, and the user and the file system allow it."""
    with contextlib.suppress(OSError):
        status = os.stat(old)
        new.chmod(stat.S_IMODE(status.st_mode))
        if hasattr(os, "chown"):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)


def is_partial(path: Path) -> bool:
    return re.fullmatch(r"\.[0-9a-f]{16}\.partial", path.name) is not None and path.is_file()


def _hidden_name() -> str:
    return f".{secrets.token_hex(8)}.partial"


@contextlib.contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None
