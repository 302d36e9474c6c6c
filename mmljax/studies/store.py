"""Where a study's rows are kept: in memory, or in a directory that survives any interruption."""

import errno
import hashlib
import json
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmljax.studies.formats.csv_chunks import from_csv, to_csv
from mmljax.studies.formats.parquet_chunks import from_parquet, to_parquet
from mmljax.studies.table import Rows, Span, StudySchema, as_one


class Format(NamedTuple):
    """How one version of the format holds a chunk."""

    suffix: str
    encode: Callable[[StudySchema, Span, Rows], bytes]
    decode: Callable[[StudySchema, bytes], Rows]


FORMAT = "mmljax study"
FORMATS = {1: Format("csv", to_csv, from_csv), 2: Format("parquet", to_parquet, from_parquet)}
# New studies have this version. An older one keeps its own, so that whatever reads its files misses no row.
VERSION = 2
# The argument of `simulate` that decides a field of the schema, where their names differ.
_ARGUMENTS = {"settings": "truth", "sizes": "n", "angles": "parameters", "absent": "parameters"}

MANIFEST = "study.json"
LOCK = ".mmljax-lock"
PARTIAL = ".mmljax-partial"
_CHUNK = re.compile(r"chunk-s([0-9]+)-n([0-9]+)-([0-9]{10})-([0-9]{10})-[0-9a-f]{16}\.(?:csv|parquet)")


def _version_of(name: str) -> int:
    """The version of the format that a chunk's file is in."""
    return next(version for version, each in FORMATS.items() if name.endswith(each.suffix))


def _written(label: object) -> object:
    label = label.item() if isinstance(label, np.number | np.bool_ | np.str_) else label
    if isinstance(label, tuple):
        return [_written(item) for item in label]
    if isinstance(label, frozenset):
        return {"set": sorted(map(_written, label), key=json.dumps)}
    if type(label) is float and not np.isfinite(label):
        return {"float": repr(label)}
    if label is None or type(label) in {str, int, float, bool}:
        return label
    raise ValueError(
        f"The label {label!r} cannot be stored. With `path`, use text, numbers, None, or tuples or "
        "frozensets of them."
    )


def _read(label: object) -> Hashable:
    if isinstance(label, dict):
        return frozenset(map(_read, label["set"])) if "set" in label else float(label["float"])
    return tuple(map(_read, label)) if isinstance(label, list) else label


def _with_labels(columns: dict[str, Any], convert: Callable[[object], object]) -> dict[str, Any]:
    lists = {name: columns[name] for name in ("methods", "candidates")}
    return columns | {name: labels and [convert(label) for label in labels] for name, labels in lists.items()}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class _Damaged(ValueError):
    """A manifest is not as it was written."""


@dataclass(frozen=True)
class Manifest:
    """`study.json`, which says what a stored study is.

    Attributes:
        fingerprint: The fingerprint of the call which began the study.
        verified: The `code` of a later call that gave all the stored rows again, and then added to them.
        version: The version of the format in which chunks are written.
    """

    schema: StudySchema
    fingerprint: dict[str, Any]
    replicates: int
    verified: dict[str, Any] | None = None
    version: int = VERSION

    @property
    def code(self) -> dict[str, Any]:
        """The `versions` and the `programs` that are known to give the rows. The latter may be unknown."""
        return self.verified or {name: self.fingerprint.get(name) for name in ("versions", "programs")}

    @cached_property
    def _columns(self) -> dict[str, Any]:
        return _with_labels(asdict(self.schema), _written)

    @cached_property
    def id(self) -> str:
        """The id enters each chunk's checksum, so that another study's chunk is never taken for our own."""
        return _digest([self._columns, self.fingerprint | {"versions": None}])

    def difference(self, given: "Manifest") -> str | None:
        """The first argument in which the two schemas differ, if there is one."""
        for name, stored in self._columns.items():
            if _digest(stored) != _digest(given._columns[name]):
                return _ARGUMENTS.get(name, name)
        return None

    def encode(self) -> bytes:
        head = {"format": FORMAT, "version": self.version, "id": self.id, "replicates": self.replicates}
        body = head | self._columns | {"fingerprint": self.fingerprint}
        if self.verified is not None:
            body["verified"] = self.verified
        body["checksum"] = _digest(body)
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in body.items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()

    @classmethod
    def decode(cls, content: bytes) -> "Manifest":
        try:
            body = json.loads(content)
        except ValueError as error:
            raise _Damaged(str(error)) from None
        if not isinstance(body, dict) or body.get("format") != FORMAT:
            raise _Damaged("It does not describe a study.")
        if body.get("version") not in list(FORMATS):
            raise ValueError(
                f"The study is stored in format version {body.get('version')}, but this mmljax reads "
                f"versions up to {VERSION}. Upgrade mmljax."
            )
        if body.pop("checksum", None) != _digest(body):
            raise _Damaged("Its checksum is wrong.")
        columns = {name: body[name] for name in StudySchema.__dataclass_fields__}
        schema = StudySchema(**_with_labels(columns, _read))
        return cls(schema, body["fingerprint"], body["replicates"], body.get("verified"), body["version"])


class ChunkStore:
    """Finished chunks, in memory. They may overlap."""

    def __init__(self) -> None:
        self._cells: dict[tuple[int, int], dict[Span, Any]] = defaultdict(dict)

    @property
    def takes_encoded(self) -> bool:
        """Whether `add` takes a chunk that is already in the current format, as well as its rows."""
        return False

    def add(self, span: Span, content: Any) -> None:
        self._cells[span[:2]][span] = content

    def _load(self, span: Span) -> Rows:
        return self._cells[span[:2]][span]

    def _walk(self, wanted: Span) -> Iterator[tuple[Span, Span | None]]:
        """Consecutive parts of `wanted`, each with the chunk that holds it, or None."""
        reached = wanted.start
        for span in sorted(self._cells[wanted[:2]]):
            start = min(span.start, wanted.stop)
            stop = min(span.stop, wanted.stop)
            if start > reached:
                yield wanted._replace(start=reached, stop=start), None
            reached = max(reached, start)
            if stop > reached:
                yield wanted._replace(start=reached, stop=stop), span
                reached = stop
        if reached < wanted.stop:
            yield wanted._replace(start=reached), None

    def missing(self, *wanted: Span) -> list[Span]:
        return [part for span in wanted for part, holder in self._walk(span) if holder is None]

    def held(self, cell: Span) -> list[Span]:
        """All the replicates that it holds of one setting and size, in parts that do not overlap."""
        stop = max((span.stop for span in self._cells[cell[:2]]), default=0)
        return [part for part, holder in self._walk(cell._replace(stop=stop)) if holder is not None]

    def read(self, wanted: Span) -> Iterator[Rows]:
        for part, holder in self._walk(wanted):
            assert holder is not None
            yield self._load(holder).between(part.start - holder.start, part.stop - holder.start)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock the directory. The system releases a lock when its holder dies, so none is ever stale."""
    with (path / LOCK).open("ab") as file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            message = f"Another run is writing to {path}. Wait for it, or choose another `path`."
            raise ValueError(message) from None
        except OSError as error:
            # Some clusters' file systems have no locks. Checksums still expose a file that two runs wrote.
            if error.errno not in {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP}:
                raise
            warnings.warn(f"{path} cannot be locked. Let only one run write there at a time.", stacklevel=2)
        yield


def _listing(path: Path) -> dict[str, tuple[int, int]]:
    """The sizes and times of the study's files, which another run would change by writing there."""
    files = (file for file in path.iterdir() if file.name == MANIFEST or _CHUNK.fullmatch(file.name))
    stats = {file.name: file.stat() for file in files if file.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


class Directory(ChunkStore):
    """Chunks as files, each named after its replicates and its checksum. Only their names stay in memory.

    No file is ever deleted or overwritten, except an unfinished write and the study's own intact manifest.

    Attributes:
        has_manifest: Whether `manifest` was read from the directory.
        strays: The files that are named like chunks, and fail their checksums: damaged, or another study's.
    """

    def __init__(self, path: Path, given: Manifest | None = None) -> None:
        """Read the directory. The `given` manifest stands in for one that is missing or damaged."""
        super().__init__()
        self.path = path
        self.strays: dict[str, Span] = {}
        self._is_recorded = False
        # This comes before any reading, so that another run's write from here on is noticed.
        self._files = _listing(path) if path.exists() else {}
        try:
            self.manifest = Manifest.decode((path / MANIFEST).read_bytes())
        except (_Damaged, FileNotFoundError) as error:
            if given is None and isinstance(error, _Damaged):
                advice = "Repeat the call of `simulate` to restore it."
                raise ValueError(f"{path / MANIFEST} is damaged. {error} {advice}") from None
            if given is None:
                raise
            self.manifest = given
        self.has_manifest = self.manifest is not given
        for name in self._files:
            if match := _CHUNK.fullmatch(name):
                span = Span(*map(int, match.groups()))
                if self._is_named(name, span, (path / name).read_bytes()):
                    super().add(span, name)
                else:
                    self.strays[name] = span
        if not self.has_manifest:
            versions = [_version_of(name) for cell in self._cells.values() for name in cell.values()]
            self.manifest = replace(self.manifest, version=min(versions, default=self.manifest.version))

    @property
    def takes_encoded(self) -> bool:
        return self.manifest.version == VERSION

    def _name(self, span: Span, content: bytes, version: int) -> str:
        stem = f"chunk-s{span.setting}-n{span.n}-{span.start:010}-{span.stop:010}"
        checksum = hashlib.sha256((self.manifest.id + stem).encode())
        checksum.update(content)
        return f"{stem}-{checksum.hexdigest()[:16]}.{FORMATS[version].suffix}"

    def _is_named(self, name: str, span: Span, content: bytes) -> bool:
        """Whether this content has the checksum in a file's name."""
        return self._name(span, content, _version_of(name)) == name

    def _write(self, name: str, content: bytes) -> None:
        """Write a file whole or not at all. If a power cut undoes the rename, the chunk is redone."""
        partial = self.path / PARTIAL
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    def _set_aside(self, name: str) -> None:
        """What looks like damage may be someone's edit, so the file is kept under a name that is free."""
        places = (self.path / f"damaged-{number}-{name}" for number in count(1))
        (self.path / name).rename(next(place for place in places if not os.path.lexists(place)))
        self.strays.pop(name, None)

    def _record(self) -> None:
        """Write the manifest. This waits for the first chunk, so that a model that fails claims no path."""
        file = self.path / MANIFEST
        content = self.manifest.encode()
        if file.exists() and not self.has_manifest:
            self._set_aside(MANIFEST)
        if not (file.exists() and file.read_bytes() == content):
            self._write(MANIFEST, content)
        self.has_manifest = True
        self._is_recorded = True

    def add(self, span: Span, content: Rows | bytes) -> None:
        version = self.manifest.version
        if isinstance(content, Rows):
            content = FORMATS[version].encode(self.manifest.schema, span, content)
        if not self._is_recorded:
            self._record()
        name = self._name(span, content, version)
        if (self.path / name).exists():
            self._set_aside(name)
        self._write(name, content)
        super().add(span, name)

    def _load(self, span: Span) -> Rows:
        file = self.path / self._cells[span[:2]][span]
        content = file.read_bytes() if file.exists() else b""
        if not self._is_named(file.name, span, content):
            raise ValueError(f"{file} is missing or damaged. Repeat the call of `simulate` to redo it.")
        return FORMATS[_version_of(file.name)].decode(self.manifest.schema, content)

    def _set_aside_redone(self) -> None:
        """A stray is known to be this study's if the rows that were redone give the checksum in its name."""
        for name, span in list(self.strays.items()):
            if span.size > 0 and not self.missing(span):
                rows = as_one(list(self.read(span)))
                content = FORMATS[_version_of(name)].encode(self.manifest.schema, span, rows)
                if self._is_named(name, span, content):
                    self._set_aside(name)

    @classmethod
    def at(cls, path: Path, given: Manifest) -> "Directory":
        """The study that `path` holds, or else the `given` one if it can go there. Nothing is written."""
        if path.exists() and not path.is_dir():
            raise ValueError(f"`path` must be a directory, but {path} is a file.")
        if os.access(path / LOCK, os.W_OK):
            # A busy directory is refused before any time is spent on checking its rows.
            with _locked(path):
                pass
        others = {file.name for file in path.iterdir()} - {LOCK, PARTIAL} if path.exists() else set()
        store = cls(path, given)
        # A chunk whose checksum holds under this study's id proves whose the directory is.
        if others and not (store.has_manifest or store._cells):
            raise ValueError(
                f"{path} is not empty, and has no readable {MANIFEST} or chunk of this study. Choose a new "
                "or empty directory as `path`."
            )
        return store

    @contextmanager
    def writing(self, given: Manifest) -> Iterator[None]:
        """Lock the directory, for the chunks of a call that is known to give the rows already there."""
        stored = self.manifest
        self.path.mkdir(parents=True, exist_ok=True)
        with _locked(self.path):
            if _listing(self.path) != self._files:
                raise ValueError(f"Another run has just written to {self.path}. Repeat the call.")
            verified = stored.verified if stored.code == given.code else given.code
            replicates = max(stored.replicates, given.replicates)
            self.manifest = replace(stored, replicates=replicates, verified=verified)
            (self.path / PARTIAL).unlink(missing_ok=True)
            yield
            self._record()
            self._set_aside_redone()
