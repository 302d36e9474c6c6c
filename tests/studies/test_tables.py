"""The chunk format, and sums over blocks."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mmljax.studies.store import FORMATS, ChunkStore, Manifest
from mmljax.studies.study import RunningMoments
from mmljax.studies.table import Span, StudySchema, Words, evened, joined

QUICK = settings(max_examples=40, derandomize=True, deadline=None)
ATOMS = st.text(st.characters(), max_size=5) | st.sampled_from(
    ["NA", "", '"', "a,\n\r\0", None, True, 1, 0.1, np.inf]
)
LABELS = st.lists(ATOMS | st.tuples(ATOMS, ATOMS) | st.frozensets(ATOMS, max_size=1), min_size=2, max_size=2)


def schema_with(methods, candidates=None, name="a"):
    return StudySchema(
        settings=["prior"],
        sizes=[3],
        methods=methods,
        candidates=candidates,
        parameters=[name],
        angles=[],
        absent=[[]],
        metrics=[],
    )


@pytest.mark.parametrize("version", FORMATS)
@QUICK
@given(LABELS, LABELS, st.text(max_size=3), arrays(float, (5, 4, 2), elements=st.floats()))
def test_labels_and_floats_survive_exactly(version, methods, candidates, name, numbers):
    schema = schema_with(methods, candidates, f"p{name}")
    rows = schema.blank(4)._replace(numbers=numbers)
    rows = rows._replace(status=Words(("stalled", "unused", "ok"), np.array([[2, 0]] * 4)))
    rows.choice[1], rows.ok[1], rows.failed[2] = [0, 1], True, 1
    _, encode, decode = FORMATS[version]
    content = encode(schema, Span(0, 3, 5, 9), rows)
    stored = Manifest.decode(Manifest(schema, {}, 9).encode()).schema
    assert repr(stored) == repr(schema)
    read = decode(stored, content)
    for pair in zip(rows, read, strict=True):
        before, after = (part.spelt() if isinstance(part, Words) else part for part in pair)
        assert repr(before.tolist()) == repr(after.tolist())
    assert encode(stored, Span(0, 3, 5, 9), read) == content
    frame = (pd.read_csv if version == 1 else pd.read_parquet)(io.BytesIO(content))
    assert list(frame["replicate"]) == [5, 5, 6, 6, 7, 7, 8, 8]


@QUICK
@given(st.lists(st.lists(st.sampled_from(["ok", "stalled", "retired"]), min_size=1), min_size=1))
def test_words_keep_their_meanings_when_their_lists_of_names_differ(parts):
    words = Words.joined([Words.of(np.array(part, object)) for part in parts])
    assert list(words.spelt()) == [word for part in parts for word in part]


@QUICK
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), max_size=6),
    st.integers(1, 25),
    st.integers(1, 8),
)
def test_any_chunks_give_each_replicate_once(chunks, count, size):
    schema, store, wanted = schema_with(["m"]), ChunkStore(), Span(0, 3, 0, count)

    def add(span):
        rows = schema.blank(span.stop - span.start)
        rows.choice[:, 0] = np.arange(span.start, span.stop)
        store.add(span, rows)

    for start, length in chunks:
        add(Span(0, 3, start, start + length))
    held, gaps = {i for start, length in chunks for i in range(start, start + length)}, store.missing(wanted)
    assert [i for gap in gaps for i in range(gap.start, gap.stop)] == sorted(set(range(count)) - held)
    for gap in gaps:
        add(gap)
    blocks = list(evened(store.read(wanted), size))
    assert all(len(block.ok) == size for block in blocks[:-1])
    assert list(joined(blocks).choice[:, 0]) == list(range(count))


@QUICK
@given(st.lists(st.integers(0, 50), max_size=5))
def test_moments_of_blocks_are_those_of_the_whole(cuts):
    values, moments = np.random.default_rng(0).normal(1e6, 1, (2, 50)), RunningMoments()
    values[1, 7] = np.inf
    with np.errstate(invalid="ignore"):
        for block in np.split(values, sorted(cuts), axis=1):
            moments.add(block)
    np.testing.assert_allclose(moments.mean, values.mean(1), rtol=1e-14)
    np.testing.assert_allclose(moments.sd, [values[0].std(ddof=1), np.nan], rtol=1e-9)
