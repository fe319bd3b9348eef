"""The overlay against the kernel: the same calls give the same answers, and change nothing."""

import os
import stat
import tempfile
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from spmd_types._script.files import journal
from spmd_types._script.files.calls import Calls
from spmd_types._script.files.overlay import Overlay

paths = st.sampled_from(
    ["a", "b", "d", "e", "l", "d/a", "d/b", "d/s", "d/s/a", "e/a", "e/s", "l/a", "l/../b", "e/s/a"]
)
FLAGS = [os.O_CREAT | os.O_TRUNC, os.O_CREAT | os.O_APPEND, os.O_CREAT | os.O_EXCL, 0]
calls = st.one_of(
    st.tuples(st.just("write"), paths, st.sampled_from(FLAGS)),
    st.tuples(st.sampled_from(["mkdir", "rmdir", "unlink"]), paths),
    st.tuples(st.sampled_from(["rename", "rename", "symlink"]), paths, paths),
    st.tuples(st.just("truncate"), paths, st.just(1)),
)


def fill(folder):
    (folder / "d/s").mkdir(parents=True)
    for name in ("a", "d/a", "d/s/a"):
        (folder / name).write_text(name)
    (folder / "l").symlink_to("d")


def real(name, *arguments):
    return getattr(os, name)(*arguments)


def through(overlay):
    stand_ins = Calls(overlay).by_name()
    return lambda name, *arguments: stand_ins[name](getattr(os, name), *arguments)


def succeeds(system, folder, name, path, *rest):
    try:
        if name == "write":
            descriptor = system("open", f"{folder}/{path}", os.O_WRONLY | rest[0], 0o666)
            with open(descriptor, "wb") as file:
                file.write(path.encode().upper())
        elif name == "symlink":
            system(name, path.replace("/..", ""), f"{folder}/{rest[0]}")
        elif name == "rename":
            system(name, f"{folder}/{path}", f"{folder}/{rest[0]}")
        else:
            system(name, f"{folder}/{path}", *rest)
    except OSError:
        return False
    return True


def contents(system, path):
    mode = system("lstat", path).st_mode
    if stat.S_ISLNK(mode):
        return system("readlink", path)
    if stat.S_ISDIR(mode):
        return {name: contents(system, f"{path}/{name}") for name in system("listdir", path)}
    with open(system("open", path, os.O_RDONLY), "rb") as file:
        return file.read()


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(calls, max_size=16))
@example([("rename", "d", "e"), ("mkdir", "d"), ("write", "e/s/a", 0), ("rename", "e/s", "d/s")])
@example([("unlink", "d/s/a"), ("rmdir", "d/s"), ("mkdir", "d/s"), ("rename", "d", "e")])
def test_it_acts_as_the_kernel_does(program):
    with tempfile.TemporaryDirectory() as scratch:
        plain, kept, first, second = (os.path.realpath(f"{scratch}/{name}") for name in "pkfs")
        fill(Path(plain))
        fill(Path(kept))
        before, held = contents(real, kept), through(Overlay(first, keeps_versions=True))
        for call in program:
            assert succeeds(held, kept, *call) == succeeds(real, plain, *call), call
            assert contents(held, kept) == contents(real, plain), call
        later = Overlay(second)
        for change in journal.read(first):
            later.repeat(change)
        assert contents(through(later), kept) == contents(real, plain)
        assert contents(real, kept) == before


def test_a_folder_is_renamed_without_copying_and_shows_what_others_write(tmp_path):
    fill(tmp_path / "data")
    held = through(Overlay(str(tmp_path / "overlay")))
    held("rename", f"{tmp_path}/data/d", f"{tmp_path}/data/e")
    assert held("stat", f"{tmp_path}/data/e/s/a").st_ino == (tmp_path / "data/d/s/a").stat().st_ino
    (tmp_path / "data/new").write_text("by another process")
    assert sorted(held("listdir", f"{tmp_path}/data")) == ["a", "e", "l", "new"]


def test_a_cache_fills_but_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/old").write_text("kept")
    os.utime(tmp_path / "hub/old", (0, 0))
    held = through(Overlay(str(tmp_path / "overlay")))
    assert succeeds(held, tmp_path, "write", "hub/part", os.O_CREAT)
    assert succeeds(held, tmp_path, "rename", "hub/part", "hub/new")
    assert succeeds(held, tmp_path, "unlink", "hub/old")
    assert succeeds(held, tmp_path, "write", "checkpoint", os.O_CREAT)
    assert sorted(os.listdir(tmp_path / "hub")) == ["new", "old"]
    assert not (tmp_path / "checkpoint").exists()
