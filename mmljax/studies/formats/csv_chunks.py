"""Format version 1: a chunk as CSV. A study that was begun in it stays in it."""

import io
import re
import unicodedata
from collections.abc import Iterable
from itertools import chain

import numpy as np

from mmljax.studies.table import Rows, Span, StudySchema, Words, objects

_MONTHS = (
    "jan|january|feb|february|mar|march|apr|april|may|jun|june|jul|july|aug|august|sep|sept|september|"
    "oct|october|nov|november|dec|december"
)
# A spreadsheet would not leave these as text. A leading apostrophe counts, so that the mark can be undone.
_NOT_TEXT = re.compile(
    rf"""
    [=+\-@\#'].*                                                  # a formula, or an error such as #N/A
    | true | false
    | (?=.*\d) (?: [\d\W] | (?<=\d)[et] | [ap]m | (?:{_MONTHS})(?![a-z]) )+  # a number, a date or a time
    """,
    re.IGNORECASE | re.VERBOSE,
)


def _field(label: object) -> str:
    """A label as one line of text, for people and their tools. mmljax reads labels from `study.json`."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(label))
    # Spreadsheets skip leading spaces, and some take full-width signs for the usual ones.
    if isinstance(label, str) and _NOT_TEXT.fullmatch(unicodedata.normalize("NFKC", text).strip()):
        text = "'" + text
    # A semicolon is the separator in many countries.
    return '"' + text.replace('"', '""') + '"' if {",", ";", '"'} & set(text) else text


def _floats(values: np.ndarray) -> Iterable[str]:
    """Exact text for each float. Formatting is slow, so a column of one or two values does it only twice."""
    bits = values.view(np.int64)
    same = bits == bits[0]
    other = np.argmin(same)
    if np.all(same | (bits == bits[other])):
        return objects([repr(values[other].item()), repr(values[0].item())])[same.astype(int)]
    return map(repr, values.tolist())


def to_csv(schema: StudySchema, span: Span, rows: Rows) -> bytes:
    """A chunk's rows as CSV, with every float exact."""
    candidates = schema.candidates or []
    names = objects([*map(_field, candidates), ""])[:-1]
    places = objects([*map(str, range(len(candidates))), "-1"])[:-1]
    lines = []
    for method, label in enumerate(schema.methods):
        choice = rows.choice[:, method]
        keys = map(f"{span.setting},{span.n},{{}}".format, range(span.start, span.stop))
        columns = [
            keys,
            [_field(label)] * span.size,
            objects(["False", "True"])[rows.ok[:, method].astype(int)],
            rows.status[:, method].spelt(),
            rows.code[:, method].spelt(),
            names[choice],
            places[choice],
            places[rows.failed[:, method]],
            *map(_floats, rows.numbers[..., method]),
        ]
        lines.append(map(",".join, zip(*columns, strict=True)))
    header = ",".join(map(_field, schema.header))
    return "\n".join([header, *chain.from_iterable(zip(*lines, strict=True)), ""]).encode()


def from_csv(schema: StudySchema, content: bytes) -> Rows:
    header = schema.header
    width = len(schema.numbers)
    kinds = [("ok", "U5"), ("status", object), ("code", object), ("_choice", np.int32), ("_failed", np.int32)]
    places = [*(header.index(name) for name, _ in kinds), *range(len(header) - width, len(header))]
    # NumPy's parser rounds correctly. Whether that of pandas does depends on its version.
    table = np.loadtxt(
        io.BytesIO(content),
        np.dtype([*kinds, ("numbers", float, (width,))]),
        comments=None,
        delimiter=",",
        quotechar='"',
        skiprows=1,
        usecols=places,
        encoding="utf-8",
    ).reshape(-1, len(schema.methods))
    return Rows(
        ok=table["ok"] == "True",
        status=Words.of(table["status"]),
        code=Words.of(table["code"]),
        choice=table["_choice"],
        failed=table["_failed"],
        numbers=np.moveaxis(table["numbers"], -1, 0),
    )
