"""Ctrl-C or a full disk never leaves a half-written output, or harms an existing one."""

import multiprocessing
import os
import stat
from concurrent.futures import ProcessPoolExecutor

import pytest

import jaxgraph
from jaxgraph.util import atomic
from tests.faults import writers


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """Calls a function in another process, since a limit on files would also hit pytest's own."""
    spawn, folder = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("inputs")
    with ProcessPoolExecutor(1, spawn, writers.set_up, (folder,)) as pool:
        yield lambda *call: pool.submit(*call).result()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", writers.WRITERS)
def test_a_fault_changes_nothing(name, apart, tmp_path):
    used, empty = tmp_path / "used", tmp_path / "empty"
    used.mkdir(), empty.mkdir()
    apart(writers.write, name, used)
    old = {path: content + b"old" for path, content in contents(used).items() if content}
    for path, content in old.items():
        path.write_bytes(content)
        path.chmod(0o640)

    for folder in (used, empty):
        before = contents(folder)
        with pytest.raises(jaxgraph.Error, match=r"cannot write .*: File too large"):
            apart(writers.write_to_a_full_disk, name, folder, max(map(len, old.values())) // 2)
        assert contents(folder) == before
        with pytest.raises(KeyboardInterrupt):
            apart(writers.write_until_ctrl_c, name, folder)
        assert contents(folder) == before

    apart(writers.write, name, used)
    assert any(path.read_bytes() != content for path, content in old.items())
    assert {stat.S_IMODE(path.stat().st_mode) for path in old} == {0o640}


def test_a_profile_needs_room_for_its_trace(apart):
    with pytest.raises(jaxgraph.Error, match="File too large"):
        apart(writers.profile_on_a_full_disk)


def test_a_folders_files_are_put_in_place_together(tmp_path):
    (tmp_path / "first").write_text("old")
    (tmp_path / "last").mkdir()
    before = contents(tmp_path)
    with pytest.raises(jaxgraph.Error, match="last: it is a folder"):
        atomic.write_folder(tmp_path, {"first": b"new", "sub/second": b"new", "last": b"new"})
    assert contents(tmp_path) == before


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("file")
    atomic.write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "new"


def test_a_read_only_file_stays(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("old")
    path.chmod(0o444)
    if os.geteuid() == 0:  # root may write anything, so it gets the answer that others do
        monkeypatch.setattr(os, "access", lambda path, _: bool(os.stat(path).st_mode & 0o200))
    with pytest.raises(jaxgraph.Error, match="Permission denied"):
        atomic.write_text(path, "new")
    assert path.read_text() == "old"


@pytest.mark.parametrize("path", [None, 1, b"bytes", "a\0b", "x" * 300, "absent/file", ""])
def test_what_cannot_be_written_to(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jaxgraph.Error, match=r"expected a path|cannot write"):
        atomic.write_text(path, "new")
    assert not contents(tmp_path)
