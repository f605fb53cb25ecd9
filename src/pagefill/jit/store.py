"""The disk cache of built kernels. It only saves time: whatever goes wrong with it, `build` still builds.

An entry is one file: a seal, the length of the log, the log, the cubin. The seal is a SHA-256 of the key and
all the rest, so it fails on damage and on another build's entry alike.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import stat
import struct
import tempfile
from pathlib import Path

import filelock

from pagefill import env
from pagefill.errors import MissingBuild
from pagefill.jit import nvrtc, recording
from pagefill.jit.nvrtc import Binary, Program

_FORMAT = 1
_SUFFIX = ".kernel"
_SEAL_BYTES = hashlib.sha256().digest_size
_LOG_SIZE = struct.Struct("<Q")
_MAX_NAME = 160  # leaves room for the digest and suffixes in a file name of 255 bytes

# The system frees a dead builder's lock at once. This bounds the wait for one that is stopped or stuck.
_PATIENCE_SECONDS = 120.0


def directory() -> Path:
    """Where builds are kept. The folder is made by the first build."""
    if chosen := os.environ.get("PAGEFILL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "pagefill")
    return Path(tempfile.gettempdir(), f"pagefill-{os.geteuid()}")  # a user with no home, as in containers


def build(program: Program) -> Binary:
    """The cached build of `program`, made if need be. Processes that ask together share one build."""
    path, key = _locate(program)
    if binary := _read(path, key):
        return binary
    if env.forbids_jit():
        raise MissingBuild
    with contextlib.ExitStack() as held:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(path.with_suffix(".lock"), _PATIENCE_SECONDS, mode=0o600))
        except (OSError, NotImplementedError):
            pass  # Without the lock, the worst that happens is that two processes do the same work.
        if binary := _read(path, key):
            return binary
        recording.note_build(program.name)
        binary = nvrtc.compile_program(program)
        try:
            _publish(path, key, binary)
        except OSError as error:
            _warn_once(
                f"pagefill cannot save kernels in {path.parent} ({error.strerror}), so each process will "
                "build its own. Set PAGEFILL_CACHE_DIR to a folder that you can write to."
            )
        return binary


def usage() -> tuple[int, int]:
    """How many builds the cache holds, and their size in bytes."""
    sizes = []
    with contextlib.suppress(OSError), os.scandir(directory()) as files:
        for file in files:
            with contextlib.suppress(OSError):
                if file.name.endswith(_SUFFIX) and file.is_file():
                    sizes.append(file.stat().st_size)
    return len(sizes), sum(sizes)


def _locate(program: Program) -> tuple[Path, bytes]:
    """The path of a program's entry, and its key: a digest of all that shapes the binary."""
    headers = sorted(program.headers.items())
    inputs = [_FORMAT, nvrtc.version(), program.arch, program.flags, program.source, headers]
    key = hashlib.sha256(json.dumps(inputs).encode()).digest()
    name = "-".join(re.findall(r"[A-Za-z0-9_]+", program.name))[:_MAX_NAME] or "kernel"
    return directory() / f"{name}-{key.hex()[:24]}{_SUFFIX}", key


def _seal(key: bytes, body: bytes) -> bytes:
    return hashlib.sha256(key + body).digest()


def _read(path: Path, key: bytes) -> Binary | None:
    """The entry at `path`, unless it is missing, damaged or foreign."""
    try:
        body = _sound_body(path, key)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        _warn_once(f"pagefill is not using a kernel in {path.parent} ({why}), and counts it as missing.")
        return None
    log_end = _LOG_SIZE.size + _LOG_SIZE.unpack_from(body)[0]
    return Binary(cubin=body[log_end:], log=body[_LOG_SIZE.size : log_end].decode())


def _sound_body(path: Path, key: bytes) -> bytes:
    """Anyone can compute a seal, so code is taken only from files that no other user could have written."""
    if path.is_symlink():
        raise ValueError("it is a link")
    with open(path, "rb", opener=_open_in_place) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a plain file")
        if status.st_uid not in (os.geteuid(), 0):
            raise ValueError("it belongs to another user")
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise ValueError("other users can write to it")
        seal, body = file.read(_SEAL_BYTES), file.read()
    if seal != _seal(key, body):
        raise ValueError("its checksum fails")
    return body


def _open_in_place(name: str, flags: int) -> int:
    """A pipe in an entry's place must not hang the open, nor a link lead to a file that is no entry."""
    return os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def _publish(path: Path, key: bytes, binary: Binary) -> None:
    """Write the entry beside `path` and rename it, so that readers see all of it or none."""
    log = binary.log.encode()
    body = _LOG_SIZE.pack(len(log)) + log + binary.cubin
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".draft")  # mode 0600
    try:
        with open(descriptor, "wb") as file:
            file.write(_seal(key, body) + body)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


@functools.cache
def _warn_once(message: str) -> None:
    # Logged, since `warnings.warn` raises under -W error, and a bad cache must stop nobody.
    logging.getLogger("pagefill").warning(message)
