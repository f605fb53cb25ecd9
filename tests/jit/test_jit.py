"""The compiler and the disk cache, with real builds and real processes."""

import dataclasses
import errno
import multiprocessing
import os
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest

from pagefill.errors import MissingBuild, PagefillError
from pagefill.jit import nvrtc, store

PROGRAM = nvrtc.Program(
    name="fill page=16 layout=paged",
    source='#include "value.cuh"\nextern "C" __global__ void fill(int* out) { *out = kValue + OFFSET; }\n',
    headers={"value.cuh": "constexpr int kValue = 1;\n"},
    flags=("-std=c++20", "-DOFFSET=2", "--ptxas-options=-v"),
    arch="sm_90a",
)
NOBODY = 65534
WAIT_SECONDS = 100

# Children of a fork server are separate processes that do not each pay for importing torch.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "pytest"])


@pytest.fixture(scope="module")
def expected():
    """PROGRAM's cubin, straight from the compiler."""
    try:
        nvrtc.version()
    except PagefillError as error:
        pytest.skip(str(error))
    return nvrtc.compile_program(PROGRAM).cubin


needs_nvrtc = pytest.mark.usefixtures("expected")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGEFILL_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def compiled(monkeypatch):
    """The programs that reach the compiler in this process."""
    programs = []
    compile_program = nvrtc.compile_program

    def record(program):
        programs.append(program)
        return compile_program(program)

    monkeypatch.setattr(nvrtc, "compile_program", record)
    return programs


def worker(folder, results, *, barrier=None, compiling=None, delay=0, user=None, patience=None):
    """Build PROGRAM through the cache; report the cubin and whether this process compiled it."""
    os.environ["PAGEFILL_CACHE_DIR"] = str(folder)
    compile_program = nvrtc.compile_program
    programs = []

    def compile_slowly(program):
        programs.append(program)
        if compiling:
            compiling.set()
        time.sleep(delay)
        return compile_program(program)

    nvrtc.compile_program = compile_slowly
    nvrtc.version()  # loads the compiler, which another user may be unable to read
    if patience is not None:
        store._PATIENCE_SECONDS = patience
    if user is not None:
        os.setuid(user)
    if barrier:
        barrier.wait(WAIT_SECONDS)
    results.put((store.build(PROGRAM).cubin, bool(programs)))


@pytest.fixture
def start():
    """Starts a worker, and kills it when the test ends."""
    processes = []

    def start_worker(*args, **options):
        processes.append(PROCESSES.Process(target=worker, args=args, kwargs=options))
        processes[-1].start()
        return processes[-1]

    yield start_worker
    for process in processes:
        process.kill()
        process.join()


def is_cached(program):
    with mock.patch.dict(os.environ, PAGEFILL_NO_JIT="1"):
        try:
            return bool(store.build(program))
        except MissingBuild:
            return False


def only_entry(folder):
    (entry,) = folder.glob("*.kernel")
    return entry


@needs_nvrtc
def test_compiler_gives_a_cubin_and_the_report_of_ptxas():
    cubin, log = nvrtc.compile_program(PROGRAM)
    assert cubin.startswith(b"\x7fELF")
    assert "'fill' for 'sm_90a'" in log
    assert "0 bytes spill stores" in log
    assert nvrtc.compile_program(dataclasses.replace(PROGRAM, flags=("-DOFFSET=2",))).log == ""


@needs_nvrtc
def test_version_names_the_patch_release():
    assert [part.isdigit() for part in nvrtc.version().split(".")] == [True] * 3


@needs_nvrtc
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"headers": {"value.cuh": "int x = missing;"}}, r'(?s)fill page=16.*value.cuh\(1\).*"missing"'),
        ({"flags": ("--no-such-flag",)}, "--no-such-flag"),
        ({"arch": "compute_90"}, "needs a real chip"),
    ],
)
def test_failed_build_says_why_and_leaves_the_cache_usable(folder, expected, change, message):
    with pytest.raises(PagefillError, match=message):
        store.build(dataclasses.replace(PROGRAM, **change))
    assert store.usage() == (0, 0)
    assert store.build(PROGRAM).cubin == expected


def test_missing_compiler_says_what_to_install():
    script = """
import sys, types
sys.modules["cuda"] = sys.modules["cuda.bindings"] = None
from pagefill.errors import MissingBuild, PagefillError
from pagefill.jit import nvrtc, store

def report():
    try:
        store.build(nvrtc.Program("empty", "", {}, (), "sm_90a"))
    except PagefillError as error:
        print(error)

def fail_to_load():
    raise RuntimeError("no libnvrtc")

report()
sys.modules["cuda.bindings"] = types.SimpleNamespace(nvrtc=types.SimpleNamespace(nvrtcVersion=fail_to_load))
report()
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(store.__file__).parents[2])}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    no_bindings, no_library = output.splitlines()
    assert "needs cuda-bindings" in no_bindings and "pip install" in no_bindings
    assert "needs NVRTC (no libnvrtc)" in no_library and "nvidia-cuda-nvrtc" in no_library


def test_directory_follows_the_environment(monkeypatch):
    monkeypatch.delenv("PAGEFILL_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert store.directory() == Path("/home/user/.cache/pagefill")
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    assert store.directory() == Path("/caches/pagefill")
    monkeypatch.setenv("PAGEFILL_CACHE_DIR", "~/kernels")
    assert store.directory() == Path("/home/user/kernels")
    monkeypatch.setenv("PAGEFILL_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", "relative")
    assert store.directory() == Path(tempfile.gettempdir(), f"pagefill-{os.geteuid()}")


def test_second_build_comes_from_a_private_cache(expected, folder, compiled, request):
    umask = os.umask(0)
    request.addfinalizer(lambda: os.umask(umask))
    assert not is_cached(PROGRAM)
    assert store.usage() == (0, 0)
    assert not folder.exists()

    first = store.build(PROGRAM)
    assert first.cubin == expected
    assert is_cached(PROGRAM)
    assert store.build(PROGRAM) == first
    assert compiled == [PROGRAM]
    assert store.usage() == (1, only_entry(folder).stat().st_size)
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [folder, *folder.iterdir()])


@pytest.mark.parametrize(
    "change",
    [
        {"source": PROGRAM.source.replace("+", "-")},
        {"headers": {"value.cuh": "constexpr int kValue = 5;\n"}},
        {"flags": ("-std=c++20", "-DOFFSET=3", "--ptxas-options=-v")},
        {"arch": "sm_80"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_input_is_in_the_key(expected, folder, change):
    store.build(PROGRAM)
    assert store.build(dataclasses.replace(PROGRAM, **change)).cubin != expected
    assert store.usage()[0] == 2


@needs_nvrtc
def test_compiler_version_is_in_the_key(folder, monkeypatch):
    store.build(PROGRAM)
    monkeypatch.setattr(nvrtc, "version", lambda: "99.0.1")
    assert not is_cached(PROGRAM)


@needs_nvrtc
@pytest.mark.parametrize("name", ["", "../a/b.c", "long " * 200, "é" * 300], ids=lambda name: name[:8])
def test_any_name_makes_a_file_inside_the_cache(folder, name):
    store.build(dataclasses.replace(PROGRAM, name=name))
    assert store.usage()[0] == 1


def flip_a_bit(entry):
    data = bytearray(entry.read_bytes())
    data[-100] ^= 1
    entry.write_bytes(data)


def swap_for_another_build(entry):
    other = dataclasses.replace(PROGRAM, name="other", flags=("-DOFFSET=7",))
    store.build(other)
    next(entry.parent.glob("other-*.kernel")).replace(entry)


def swap_for_a_pipe(entry):
    entry.unlink()
    os.mkfifo(entry)


def swap_for_a_link(entry):
    entry.symlink_to(entry.rename(entry.parent.with_name("elsewhere")))


def give_to_another_user(entry):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(entry, NOBODY, NOBODY)


SPOILERS = {
    "empty": (lambda entry: entry.write_bytes(b""), "checksum"),
    "truncated": (lambda entry: entry.write_bytes(entry.read_bytes()[:-1]), "checksum"),
    "extended": (lambda entry: entry.write_bytes(entry.read_bytes() + b"\0"), "checksum"),
    "flipped bit": (flip_a_bit, "checksum"),
    "another build": (swap_for_another_build, "checksum"),
    "pipe": (swap_for_a_pipe, "not a plain file"),
    "link": (swap_for_a_link, "a link"),
    "writable by the group": (lambda entry: entry.chmod(0o660), "other users can write"),
    "writable by others": (lambda entry: entry.chmod(0o606), "other users can write"),
    "another user's": (give_to_another_user, "another user"),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_damaged_or_foreign_entry_is_rebuilt(expected, folder, compiled, caplog, spoiler):
    spoil, reason = SPOILERS[spoiler]
    store.build(PROGRAM)
    assert caplog.messages == []
    spoil(only_entry(folder))
    assert not is_cached(PROGRAM)
    assert store.build(PROGRAM).cubin == expected
    assert compiled.count(PROGRAM) == 2
    assert is_cached(PROGRAM)
    (warning,) = caplog.messages
    assert reason in warning and str(folder) in warning


def test_folder_in_place_of_an_entry_stops_nobody(expected, folder):
    store.build(PROGRAM)
    entry = only_entry(folder)
    entry.unlink()
    entry.mkdir()
    assert store.build(PROGRAM).cubin == expected


def test_file_in_place_of_the_folder_costs_one_warning(expected, folder, caplog):
    folder.write_text("in the way")
    assert [store.build(PROGRAM).cubin for _ in range(2)] == [expected] * 2
    assert store.usage() == (0, 0)
    assert caplog.text.count("PAGEFILL_CACHE_DIR") == 1


def test_failed_write_leaves_no_part_behind(expected, folder, monkeypatch):
    def disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", disk_full)
    assert store.build(PROGRAM).cubin == expected
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_read_only_folder_stops_nobody(expected, start, monkeypatch, warm):
    results = PROCESSES.Queue()
    with tempfile.TemporaryDirectory() as folder:  # unlike tmp_path, within another user's reach
        if warm:
            monkeypatch.setenv("PAGEFILL_CACHE_DIR", folder)
            store.build(PROGRAM)
            only_entry(Path(folder)).chmod(0o444)
        os.chmod(folder, 0o555)
        before = os.listdir(folder)
        start(folder, results, user=NOBODY if os.geteuid() == 0 else None)  # root may write anywhere
        assert results.get(timeout=WAIT_SECONDS) == (expected, not warm)
        assert os.listdir(folder) == before


def test_eight_cold_processes_share_one_build(expected, folder, start):
    results, barrier = PROCESSES.Queue(), PROCESSES.Barrier(8)
    for _ in range(8):
        start(folder, results, barrier=barrier, delay=0.5)
    cubins, did_compile = zip(*[results.get(timeout=WAIT_SECONDS) for _ in range(8)], strict=True)
    assert set(cubins) == {expected}
    assert sum(did_compile) == 1


@pytest.mark.parametrize("fate", ["killed", "stuck"])
def test_lost_builder_stops_nobody(expected, folder, start, fate):
    results, compiling, barrier = PROCESSES.Queue(), PROCESSES.Event(), PROCESSES.Barrier(2)
    builder = start(folder, results, compiling=compiling, delay=3600)
    assert compiling.wait(WAIT_SECONDS)
    start(folder, results, barrier=barrier, patience=3600 if fate == "killed" else 0.2)
    barrier.wait(WAIT_SECONDS)
    if fate == "killed":
        builder.kill()
    assert results.get(timeout=WAIT_SECONDS) == (expected, True)
    assert is_cached(PROGRAM)
