"""A folder of entries that outlive the process. Any number of processes may share it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

from jaxgraph.errors import Error, PerformanceWarning
from jaxgraph.util import atomic

_ENTRY = re.compile(r"[0-9a-f]{64}\.jaxgraph")
_ABANDONED_SECONDS = 3600  # after which a partial file's writer has surely died
_CHECKSUM = hashlib.sha256().digest_size


@dataclass(frozen=True)
class CacheFolder:
    """Beyond `capacity` bytes, it drops the entries that were used longest ago."""

    path: Path
    capacity: int

    def read(self, key: bytes) -> bytes | None:
        """None if the entry is missing or damaged."""
        try:
            stored = (file := self._file(key)).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):  # a folder that is read-only still serves
            os.utime(file)
        checksum, content = stored[:_CHECKSUM], stored[_CHECKSUM:]
        return content if checksum == _checksum(key, content) else None

    def write(self, key: bytes, content: bytes) -> None:
        try:
            atomic.make_folder(self.path)
            with atomic.replacing(self._file(key)) as file:
                file.write(_checksum(key, content) + content)
            self._trim()
        except (Error, OSError) as error:
            warnings.warn(f"the cache is not kept: {error}", PerformanceWarning, stacklevel=2)

    def _file(self, key: bytes) -> Path:
        return self.path / f"{hashlib.sha256(key).hexdigest()}.jaxgraph"

    def _trim(self) -> None:
        entries = []
        for file in self.path.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another process is trimming too
                status = file.stat()
                if _ENTRY.fullmatch(file.name):
                    entries.append((status.st_mtime_ns, status.st_size, file))
                elif atomic.is_partial(file) and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    file.unlink()
        room = self.capacity
        for _, size, file in sorted(entries, reverse=True):
            if size > room:
                file.unlink(missing_ok=True)
            else:
                room -= size


def _checksum(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(key + content).digest()
