"""Format version 2: a chunk as Parquet."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mmljax.studies.table import PLACE, Rows, Span, StudySchema, Words

_TEXT_COLUMNS = ["method", "status", "code", "choice"]


def _text(label: object) -> str:
    """A label for people and their tools. A lone surrogate, which UTF-8 cannot hold, is spelt out."""
    return str(label).encode(errors="backslashreplace").decode()


def _text_column(labels: Sequence[object], places: np.ndarray) -> pa.DictionaryArray:
    """The labels at these places, where -1 is null. Equal texts give equal bytes, however they are held."""
    places = places.ravel()
    # The first count is that of the nulls.
    used = np.flatnonzero(np.bincount(places + 1)[1:])
    texts = [_text(labels[place]) for place in used.tolist()]
    dictionary, numbers = np.unique(np.array(texts, object), return_inverse=True)
    renumbered = np.zeros(len(labels) + 1, np.int32)
    renumbered[used] = numbers
    indices = pa.array(renumbered.take(places), mask=places < 0)
    return pa.DictionaryArray.from_arrays(indices, pa.array(dictionary, pa.string()))


def to_parquet(schema: StudySchema, span: Span, rows: Rows) -> bytes:
    """A chunk's rows. The same rows give the same bytes, by which a damaged file is known for our own."""
    width = len(schema.methods)
    columns = [
        np.full(span.size * width, span.setting, np.int64),
        np.full(span.size * width, span.n, np.int64),
        np.arange(span.start, span.stop, dtype=np.int64).repeat(width),
        _text_column(schema.methods, np.tile(np.arange(width), span.size)),
        rows.ok.ravel(),
        _text_column(rows.status.names, rows.status.places),
        _text_column(rows.code.names, rows.code.places),
        _text_column(schema.candidates or [], rows.choice),
        rows.choice.ravel(),
        rows.failed.ravel(),
        *rows.numbers.reshape(len(rows.numbers), -1),
    ]
    sink = pa.BufferOutputStream()
    # Without Arrow's own schema, every reader takes the labels for plain text.
    pq.write_table(
        pa.table(columns, names=[_text(name) for name in schema.header]),
        sink,
        use_dictionary=_TEXT_COLUMNS,
        write_statistics=False,
        store_schema=False,
    )
    return sink.getvalue().to_pybytes()


def from_parquet(schema: StudySchema, content: bytes) -> Rows:
    file = pq.ParquetFile(pa.BufferReader(content), read_dictionary=_TEXT_COLUMNS)
    # Arrow's threads would compete with those that drive the devices.
    columns = dict(zip(schema.header, file.read(use_threads=False).columns, strict=True))
    shape = (-1, len(schema.methods))

    def values(name: str) -> np.ndarray:
        return columns[name].to_numpy().reshape(shape)

    def words(name: str) -> Words:
        column = columns[name].combine_chunks()
        places = column.indices.to_numpy().astype(PLACE).reshape(shape)
        return Words(tuple(column.dictionary.to_pylist()), places)

    return Rows(
        ok=values("ok"),
        status=words("status"),
        code=words("code"),
        choice=values("_choice"),
        failed=values("_failed"),
        numbers=np.stack([values(name) for name in schema.numbers]),
    )
