"""A model's external data: memory-mapped, and only ever from the model's own storage."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np
from onnx import TensorProto

from jaxgraph.converters.reading import formats
from jaxgraph.errors import Error

_HUB_REPOSITORY = re.compile(r"[a-z]+--.+")  # as in models--google-bert--bert-base-cased


class ExternalData:
    """The data files of the model at `path`, which is None for a model in memory.

    They lie beside it, unless the user has named their `folder`.
    """

    def __init__(self, path: Path | None, folder: Path | None = None) -> None:
        self._path, self._folder = path, folder
        self._mapped: dict[str, np.ndarray] = {}
        self.files: list[Path] = []  # those read so far

    def read(self, tensor: TensorProto, size: int) -> np.ndarray:
        """The tensor's bytes: `size` of them, unless it states its own length."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = os.fsdecode(entries.get("location", ""))
        subject = f"the external data of tensor {tensor.name!r}, {location!r},"
        try:
            start = int(entries.get("offset") or 0)
            end = start + int(entries.get("length") or size)
        except ValueError as error:
            raise Error(f"{subject} has an offset or length that is no number: {error}") from None
        if location not in self._mapped:
            self._mapped[location] = self._map(location, subject)
        file = self._mapped[location]
        fits = 0 <= start <= end <= file.size
        # Tensors may lie inside another format, such as safetensors, but not over its signature.
        # Only a tensor of bytes may be a whole file of any kind.
        is_whole_file = tensor.data_type == TensorProto.UINT8 and end == file.size
        is_suspect = not fits or (start == 0 < end and not is_whole_file)
        head = file[: formats.HEAD].tobytes() if is_suspect else b""
        if is_suspect and (what := formats.instead_of_weights(head)):
            raise Error(f"{subject} does not hold the tensor. It looks like {what}")
        if not fits:
            raise Error(
                f"the external data file {location!r} is too short: it has {file.size} bytes, "
                f"and tensor {tensor.name!r} lies at {start} to {end}"
            )
        return file[start:end]

    def _map(self, location: str, subject: str) -> np.ndarray:
        try:
            file = _find(self._folders(subject), location, subject)
            self.files.append(file)
            if not file.stat().st_size:
                return np.empty(0, np.uint8)
            return np.asarray(np.memmap(file, np.uint8, mode="r"))
        except OSError as error:
            raise Error(f"{subject} cannot be read: {error.strerror}") from None

    def _folders(self, subject: str) -> list[Path]:
        if self._folder is not None:
            return [self._folder.resolve()]
        if self._path is None:
            raise Error(f"{subject} cannot be found from memory: load the model by its path")
        return _folders(self._path)


def _find(folders: list[Path], location: str, subject: str) -> Path:
    if os.path.isabs(location) or ".." in Path(location).parts or "\0" in location:
        raise Error(f"{subject} lies outside the model's folder")
    found = next((each / location for each in folders if (each / location).exists()), None)
    if found is None:
        raise Error(f"{subject} is missing from {folders[0]}")
    real = found.resolve()
    storage = [*folders, *(blobs for folder in folders for blobs in _hub_blobs(folder))]
    if not any(map(real.is_relative_to, storage)):
        raise Error(f"{subject} is a link that leads outside the model's folder, to {real}")
    if not real.is_file():
        raise Error(f"{subject} is not a regular file")
    return real


def _folders(model: Path) -> list[Path]:
    """The model's folder, and if the model is a link, that of each path it leads through."""
    folders = [model.parent.resolve()]
    while model.is_symlink():
        model = folders[-1] / model.readlink()
        folders.append(model.parent.resolve())
    return folders


def _hub_blobs(folder: Path) -> list[Path]:
    """A Hugging Face snapshot links into its repository's blobs, and those into the cache's."""
    for each in folder.parents:
        if each.name == "snapshots" and _HUB_REPOSITORY.fullmatch(each.parent.name):
            return [each.parent / "blobs", each.parent.parent / "blobs"]
    return []
