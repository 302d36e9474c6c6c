"""Compiled programs that outlive the process, in the user's own cache folder.

A file is JAX's serialisation of one executable, behind a checksum. It is written whole and then renamed, so
processes need no lock. Whatever goes wrong with the folder or a file, the program is compiled again.
"""

import hashlib
import os
import pickle
import platform
import re
import stat
import sys
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
import jaxlib
import numpy as np
import numpyro
import optax
import platformdirs
from jax.experimental import serialize_executable

from mmljax.core.digest import digest_of
from mmljax.core.programs import Program
from mmljax.host.runtime.mappings import kernel_file

# It names another folder, or is "off".
VARIABLE = "MMLJAX_CACHE"
# Past this many bytes, the programs that were used least recently are deleted. One is some 50 KB.
MAX_BYTES = 2**28
SUFFIX = ".program"

_CHECKSUM_BYTES = 32
# With AVX-512, XLA adds two preferences to the features that a program needs, and on loading prints that the
# processor lacks them (openxla/xla issue 44565). So those are struck off its list. A file's name covers them.
_NOISY_FEATURES = re.compile(rb",\+(?=avx512|prefer-no-)")
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[2].rglob("*.py")))))


def folder() -> Path | None:
    """Where programs are kept, or None if the cache is off."""
    setting = os.environ.get(VARIABLE, "")
    if setting.lower() in {"off", "0", "false", "no"}:
        return None
    return Path(setting or platformdirs.user_cache_dir("mmljax")).expanduser() / "programs"


def _is_private(status: os.stat_result) -> bool:
    """Loading a program runs its code, so nobody else may have been able to write it."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _installation() -> str:
    """The code that makes programs and the processor that runs them. A cluster's nodes may share a folder."""
    versions = [package.__version__ for package in (jax, jaxlib, np, numpyro, optax)]
    processor = re.findall(
        rb"^(?:model name|flags|Features|CPU part)\s*:.*", kernel_file("/proc/cpuinfo"), re.M
    )
    return digest_of(_SOURCE.hexdigest(), versions, sys.version, sorted(set(processor)) or platform.node())


def _path(key: str, device: jax.Device) -> Path | None:
    place = folder()
    compiler = (os.environ.get("XLA_FLAGS"), jax.config.values["jax_disable_most_optimizations"])
    hardware = (device.id, device.device_kind, device.client.platform_version)
    return place and place / (digest_of(key, _installation(), compiler, hardware) + SUFFIX)


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


@cache
def _start_lapack() -> None:
    """jaxlib loads LAPACK only when it lowers a call to it, and a stored program would crash without it."""
    with jax.core.eval_context():
        jax.jit(jax.lax.linalg.cholesky).trace(np.ones((1, 1), np.float32)).lower(lowering_platforms=("cpu",))


def load(key: str, device: jax.Device) -> Program | None:
    with suppress(Exception):
        path = _path(key, device)
        if path is None or not path.is_file():
            return None
        with path.open("rb") as file:
            if not (_is_private(os.fstat(file.fileno())) and _is_private(path.parent.stat())):
                return None
            checksum = file.read(_CHECKSUM_BYTES)
            content = file.read(MAX_BYTES)
        if checksum != _checksum(path, content):
            return None
        (serialised, *trees), *described = pickle.loads(zlib.decompress(content))
        if b"lapack_" in serialised:
            _start_lapack()
        executable = serialize_executable.deserialize_and_load(
            serialised, trees[0], trees[1], device.client, [device]
        )
        with suppress(OSError):
            os.utime(path)
        return Program(executable, *described)
    return None


def save(key: str, device: jax.Device, program: Program) -> None:
    with suppress(Exception):
        path = _path(key, device)
        # An executable that came from JAX's own cache is serialised without its code.
        if path is None or jax.config.values["jax_compilation_cache_dir"]:
            return
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.mkdir(0o700, exist_ok=True)
        if not _is_private(path.parent.stat()):
            return
        executable, *trees = serialize_executable.serialize(program.executable)
        executable = _NOISY_FEATURES.sub(b",-", executable)
        content = zlib.compress(pickle.dumps(((executable, *trees), *program[1:])), 1)
        handle, draft = tempfile.mkstemp(SUFFIX, ".", path.parent)
        with open(handle, "wb") as file:
            file.write(_checksum(path, content) + content)
        os.replace(draft, path)
        _trim(path.parent)


def _trim(place: Path) -> None:
    """Delete the oldest programs, and any drafts that a killed process left, until the rest fit."""
    files = []
    for path in place.glob(f"*{SUFFIX}"):
        with suppress(OSError):
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
