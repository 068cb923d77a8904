"""Building kernels: the compiler, the cache folder, and processes that fork."""

import math
import os
import stat
import sys

import pytest
import torch
from support.helpers import Decay, assert_near, decay, run_python
from support.host_threads import COMPILER

import odeadjoint as oa
from odeadjoint.compiler.targets import cxx, disk_cache
from odeadjoint.compiler.tracing.field_trace import CannotCompile

pytestmark = pytest.mark.skipif(COMPILER is None or sys.platform == "win32", reason="needs a C++ compiler")


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """An empty folder for kernels. The home folder and the usual cache are beside it."""
    for name, value in {disk_cache.FOLDER_VARIABLE: "cache", "HOME": "home", "XDG_CACHE_HOME": "home"}.items():
        (tmp_path / value).mkdir(mode=0o700, exist_ok=True)
        monkeypatch.setenv(name, str(tmp_path / value))
    oa.clear_graph_cache()
    yield tmp_path / "cache"
    oa.clear_graph_cache()


def script(path, body):
    """A program that also counts its runs, in lines of a file beside it."""
    path.write_text(f'#!/bin/sh\necho >> "{path}.runs"\n{body}\n')
    path.chmod(0o700)
    return path


def runs_of(program):
    log = program.with_name(f"{program.name}.runs")
    return len(log.read_text()) if log.exists() else 0


def test_without_a_working_compiler_auto_falls_back_and_says_so(monkeypatch):
    for compiler, cause in [
        ("no-such-compiler", "no C++ compiler was found"),
        ("false", "false failed"),
        ("g++ '", "quotation"),
    ]:
        monkeypatch.setenv("CXX", compiler)
        solution = [oa.solve(decay, torch.ones(2), [0, 1], per_sample=True) for _ in range(3)][-1]
        assert solution.stats.engine == "eager" and cause in solution.stats.engine_reason
        assert_near(solution.ys[-1], [1 / math.e] * 2)
        with pytest.raises(ValueError, match=r"C\+\+ compiler"):
            oa.solve(decay, torch.ones(2), [0, 1], engine="fused")


def test_kernels_come_from_the_cache_folder_whatever_the_batch(fused, monkeypatch, tmp_path):
    def solve(rows):
        oa.clear_graph_cache()
        ys = fused.solve(Decay().to(fused.device).requires_grad_(False), fused.tensor([1] * rows), [0, 1], dt=0.1).ys
        assert_near(ys[-1], [1 / math.e] * rows)

    monkeypatch.setenv(disk_cache.FOLDER_VARIABLE, str(tmp_path / "new" / "folder"))
    solve(2)
    (path,) = (tmp_path / "new" / "folder").iterdir()
    written = path.stat()
    solve(1000)
    assert [x.stat().st_ino for x in path.parent.iterdir()] == [written.st_ino]
    path.write_bytes(path.read_bytes()[:-100])
    solve(2)
    assert path.stat().st_size == written.st_size


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:40], lambda x: x[:-1] + b"?", lambda x: x + b"\0"])
def test_a_damaged_file_is_rebuilt(monkeypatch, tmp_path, damage):
    monkeypatch.setenv(disk_cache.FOLDER_VARIABLE, str(tmp_path))
    disk_cache.cached("source", lambda: b"first binary" * 9, bytes)
    (path,) = tmp_path.iterdir()
    assert disk_cache.cached("source", pytest.fail, bytes) == b"first binary" * 9
    path.write_bytes(damage(path.read_bytes()))
    assert (
        disk_cache.cached("source", lambda: b"second", bytes)
        == disk_cache.cached("source", pytest.fail, bytes)
        == b"second"
    )


def test_a_cache_folder_that_cannot_be_written_is_done_without(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv(disk_cache.FOLDER_VARIABLE, str(tmp_path / "file" / "folder"))
    assert disk_cache.cached("source", lambda: b"binary", bytes) == b"binary"


@pytest.mark.parametrize(
    ("body", "cause"),
    [("exec sleep 600", "did not finish"), ('for last; do :; done; echo text > "$last"', "cannot be loaded")],
    ids=["hangs", "builds what cannot be loaded"],
)
def test_a_bad_compiler_is_tried_once_and_leaves_nothing_in_the_cache(cache, monkeypatch, body, cause):
    compiler = script(cache.parent / "c++", body)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(cxx, "_SECONDS_TO_START", 1.0)
    for rows in (2, 2, 2, 3, 3, 3):
        solution = oa.solve(decay, torch.ones(rows), [0, 1], per_sample=True)
        assert_near(solution.ys[-1], [1 / math.e] * rows)
    assert solution.stats.engine == "eager" and cause in solution.stats.engine_reason
    assert runs_of(compiler) == 1 and not list(cache.iterdir())


@pytest.mark.parametrize("has_tools", [False, True])
def test_the_stub_of_a_mac_is_not_run_without_the_command_line_tools(cache, monkeypatch, has_tools):
    stub = script(cache.parent / "c++", "exit 1")
    script(cache.parent / "xcode-select", "exit 0" if has_tools else "exit 2")
    monkeypatch.setattr(cxx, "_APPLE_STUBS", str(cache.parent))
    if has_tools:
        assert cxx._find_compiler("", str(cache.parent), "darwin") == (str(stub),)
    else:
        with pytest.raises(CannotCompile, match="xcode-select --install"):
            cxx._find_compiler("", str(cache.parent), "darwin")
    assert runs_of(stub) == 0


def test_a_tilde_in_the_name_of_the_cache_folder_is_the_home_folder(cache, monkeypatch):
    monkeypatch.chdir(cache)
    monkeypatch.setenv(disk_cache.FOLDER_VARIABLE, "~/kernels")
    disk_cache.cached("source", lambda: b"binary", bytes)
    folder = cache.parent / "home" / "kernels"
    assert len(list(folder.iterdir())) == 1 and not list(cache.iterdir())
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_cache_folder_that_others_can_write_to_is_replaced_by_a_private_one(cache):
    disk_cache.cached("source", lambda: b"theirs", bytes)
    cache.chmod(0o1777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert disk_cache.cached("source", lambda: b"ours", bytes) == b"ours"
        assert disk_cache.cached("source", pytest.fail, bytes) == b"ours"


@pytest.mark.parametrize("change", ["owner", "mode"])
def test_a_kernel_that_another_user_could_have_written_is_not_loaded(cache, change):
    disk_cache.cached("source", lambda: b"theirs", bytes)
    (path,) = cache.iterdir()
    if change == "mode":
        path.chmod(0o666)
    elif os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        pytest.skip("only root can give a file away")
    assert disk_cache.cached("source", lambda: b"ours", bytes) == b"ours"


@pytest.mark.skipif(sys.platform != "linux", reason="forking is unsafe elsewhere")
def test_a_forked_worker_solves_after_its_parent_did_on_several_threads():
    output = run_python("""
        import multiprocessing, torch, odeadjoint as oa

        def work(_):
            for _ in range(3):
                solution = oa.solve(lambda t, y: -y, torch.ones(8192, 2), [0, 1], per_sample=True)
            return solution.stats.engine, round(solution.ys[-1].mean().item(), 4)

        torch.set_num_threads(2)
        results = [work(0)]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            results += pool.map_async(work, range(2)).get(timeout=120)
        print(*{*results, work(0)})
    """)
    assert output == "('fused', 0.3679)"
