import csv
import errno
import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmljax as mml
from mmljax.studies import fingerprint, simulation, store
from mmljax.studies.formats import csv_chunks
from tests.studies.cases import (
    DOSES,
    LINE,
    LOCATION,
    TRUTH,
    assert_same,
    location,
    mean,
    moments,
    quick,
    rooted,
    slope,
    snapshot,
)


def chunks(path):
    return sorted(path.glob("chunk-*"))


@pytest.fixture(scope="module")
def unbroken():
    return quick()


def begun_in(version, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulation, "Manifest", partial(store.Manifest, version=version))
        return quick(**options)


@pytest.fixture(scope="module", params=[1, 2])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def original(tmp_path_factory, version):
    path = tmp_path_factory.mktemp("original")
    begun_in(version, path=path, chunk_size=25)
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "study")


def test_pandas_reads_the_files_and_the_study_opens_without_its_model(path, version, unbroken):
    read = pd.read_csv if version == 1 else pd.read_parquet
    files = pd.concat([read(file) for file in chunks(path)], ignore_index=True)
    expected = unbroken.to_frame().drop(columns="choice")
    pd.testing.assert_frame_equal(files[list(expected)], expected, rtol=1e-12)
    opened = mml.Study.open(str(path))
    assert_same(opened, unbroken)
    assert opened.settings == [TRUTH]
    pd.testing.assert_frame_equal(pd.concat(opened.frames()), unbroken.to_frame())
    with pytest.raises(ValueError, match="does not have"):
        opened.dataset(0)


def test_format_version_1_still_opens():
    study = mml.Study.open(Path(__file__).parent / "version_1")
    frame = study.to_frame()
    assert list(frame["method"]) == ["NA", ("root", 2)] * 3
    assert list(frame["status"]) == ["ok", "ok", "ok", "not_finite", "ok", "ok"]
    assert frame["mu"][0] == 1.2048205290846548
    assert list(study.summary()["failures"]) == [0, 0, 1, 1]


def test_format_version_2_still_opens():
    # It holds the same rows as the study of version 1, in one chunk.
    assert_same(*(mml.Study.open(Path(__file__).parent / f"version_{number}") for number in (1, 2)))


def test_another_implementation_of_parquet_reads_every_digit(tmp_path):
    study = quick(path=tmp_path, chunk_size=30, methods={"007": moments, "=1+1": rooted})
    files = pl.read_parquet(tmp_path / "chunk-*.parquet")
    expected = study.to_frame(extras=True).drop(columns="_failed")
    assert set(files.columns) == {*expected, "_choice", "_failed"}
    for name in expected:
        assert repr(files[name].to_list()) == repr(expected[name].tolist())


def test_an_unfinished_study_of_version_1_is_resumed_and_extended_as_csv(tmp_path):
    # Release 0.1.0 wrote this call's first 30 replicates, in chunks of 10. The last chunk was then removed.
    options = {"n": [5, 10], "methods": {"moments": moments, ("root", 2): rooted}}
    path = shutil.copytree(Path(__file__).parent / "version_1_unfinished", tmp_path / "study")
    before = {file.name: snapshot(path)[file.name] for file in chunks(path)}
    with pytest.raises(ValueError, match="only the first 20 of 30"):
        mml.Study.open(path)
    released = pd.concat(pd.read_csv(file, dtype=str, keep_default_na=False) for file in chunks(path))
    for replicates in (30, 45):
        quick(path=path, replicates=replicates, **options)
        frame = mml.Study.open(path).to_frame(extras=True)
        pd.testing.assert_frame_equal(frame, quick(replicates=replicates, **options).to_frame(extras=True))
        assert sum(len(pd.read_csv(file)) for file in path.glob("chunk-*.csv")) == len(frame)
    assert before.items() <= snapshot(path).items()
    assert json.loads((path / "study.json").read_text())["version"] == 1
    kept = frame.query("n == 5 and replicate < 30 or replicate < 20")
    released = released.sort_values(["n", "replicate"], key=pd.to_numeric, kind="stable")
    assert set(released["status"]) == {"ok", "not_finite"}
    for name in set(frame) - {"method", "choice", "_failed"}:
        assert list(map(str, kept[name])) == list(released[name])


def test_fewer_replicates_write_nothing_and_more_extend(path):
    before = snapshot(path)
    assert_same(quick(path=path, replicates=30), quick(replicates=30))
    assert snapshot(path) == before
    quick(path=path, replicates=170, chunk_size=40)
    assert_same(mml.Study.open(path), quick(replicates=170))
    assert all(snapshot(path)[name] == before[name] for name in before if name != "study.json")


def test_damaged_chunks_are_redone_and_other_files_kept(path, unbroken):
    opened, (cut, flipped, gone, intact) = mml.Study.open(path), chunks(path)
    cut.write_bytes(cut.read_bytes().rsplit(b"\n", 2)[0] + b"\n")
    content = bytearray(flipped.read_bytes())
    content[-20] ^= 1
    flipped.write_bytes(content)
    gone.rename(path / "chunk-notes.csv")
    kept = {name: snapshot(path)[name] for name in (intact.name, "chunk-notes.csv")}
    for read in (opened.to_frame, lambda: mml.Study.open(path)):
        with pytest.raises(ValueError, match="damaged"):
            read()
    damaged = {file.name: file.read_bytes() for file in (cut, flipped)}
    assert_same(quick(path=path, chunk_size=33), unbroken)
    assert kept.items() <= snapshot(path).items() and not cut.exists()
    assert damaged == {name: (path / f"damaged-1-{name}").read_bytes() for name in damaged}


def test_an_edited_chunk_is_kept_each_time_that_its_name_is_needed(path, unbroken):
    file = chunks(path)[0]
    for note in ("first note", "second note"):
        file.write_text(note)
        assert_same(quick(path=path, chunk_size=25), unbroken)
    assert [file.read_text() for file in sorted(path.glob("damaged-*"))] == ["first note", "second note"]


def test_another_studys_chunks_are_neither_believed_nor_touched(path, tmp_path, unbroken):
    quick(path=tmp_path / "other", seed=1, chunk_size=25)
    chunks(path)[0].unlink()
    foreign = [Path(shutil.move(file, path)).name for file in chunks(tmp_path / "other")]
    kept = {name: snapshot(path)[name] for name in foreign}
    with pytest.warns(UserWarning, match="another study, 4 in all"):
        assert_same(quick(path=path, chunk_size=25), unbroken)
    assert kept.items() <= snapshot(path).items()
    assert_same(mml.Study.open(path), unbroken)


def test_a_damaged_manifest_is_restored_only_by_its_own_study(path, unbroken):
    file = path / "study.json"
    content = file.read_text()
    file.write_text(content.replace('"replicates": 100', '"replicates": 10'))
    with pytest.raises(ValueError, match="damaged"):
        mml.Study.open(path)
    with pytest.raises(ValueError, match="not empty"):
        quick(path=path, seed=1)
    assert_same(quick(path=path), unbroken)
    assert file.read_text() == content
    assert '"replicates": 10,' in (path / "damaged-1-study.json").read_text()
    file.write_text(json.dumps(json.loads(content) | {"version": 3}))
    with pytest.raises(ValueError, match="format version 3"):
        quick(path=path)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed"),
        ({"truth": TRUTH | {"mu": 1 + 1e-15}}, "truth"),
        ({"n": 5}, "n"),
        ({"methods": {"other": moments}}, "methods"),
        ({"methods": {"moments": "ml"}}, "methods"),
        ({"methods": {"moments": lambda y, x: moments(y[1:], x)}}, "method 0"),
    ],
)
def test_another_call_is_refused(path, change, named):
    before = snapshot(path)
    with pytest.raises(ValueError, match=f"differs in its {named}\\."):
        quick(path=path, **change)
    assert snapshot(path) == before


def test_models_are_told_apart_by_what_they_do(tmp_path, monkeypatch):
    options = {"truth": {"mu": 1}, "methods": {"mean": mean}, "path": tmp_path}
    first = quick(LOCATION, **options)
    with pytest.raises(ValueError, match="differs in its model"):
        quick(location(ceiling=2e6), **options)
    monkeypatch.setattr(fingerprint, "_versions", lambda: ["another jax"])
    with pytest.raises(ValueError, match="differs in its model"):
        quick(location(prior_sd=10.0001), **options)
    assert_same(first, quick(location(), **options))


def test_other_covariates_are_refused(tmp_path):
    options = {"truth": {"b": 2}, "n": 6, "methods": {"slope": slope}, "path": tmp_path}
    quick(LINE, x=DOSES, **options)
    with pytest.raises(ValueError, match="differs in its x"):
        quick(LINE, x=DOSES | {"other": np.nextafter(DOSES["other"], 2)}, **options)


@pytest.mark.parametrize("name", ["thesis.tex", "study.json"])
def test_a_directory_of_other_things_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    before = snapshot(tmp_path)
    for path, message in ((tmp_path, "not empty"), (tmp_path / name, "is a file")):
        with pytest.raises(ValueError, match=message):
            quick(path=path)
    assert snapshot(tmp_path) == before


FORMULAS = ["=1+1", "+a", "-b", "@c", " =d", "＝e", "#N/A", "'f", '=g("h", 1)']
VALUES = ["007", "1-2", "1e3", "50%", "TRUE", "SEPT2", "12:30 pm", "2020-01-01T10:00"]
WORDS = ["mml", "b[0]", "0.rate", "2-stage", "may", "e1", "margin 5", "a=b", "a;=b", "_x", "NA"]


def test_users_text_stays_text_in_a_spreadsheet(tmp_path):
    labels = [*FORMULAS, *VALUES, *WORDS, -1, ("=a", 1)]
    model = mml.Model(
        lambda theta: 0.0,
        lambda theta, y: -((y - theta["=mu"]) ** 2) / 2,
        params={"=mu": mml.real()},
        sample=lambda key, theta: theta["=mu"] + jax.random.normal(key),
    )
    options = {"model": model, "truth": {"=mu": 1}, "replicates": 1}
    study = begun_in(
        1,
        **options,
        methods={"-m": lambda y: {"=mu": y.mean()}},
        metrics={"@error": lambda model, params, truth: jnp.zeros(())},
        path=tmp_path,
    )
    header, row = csv.reader(chunks(tmp_path)[0].read_text().splitlines())
    assert {"'=mu", "true_=mu", "'@error"} < set(header) and row[3] == "'-m"
    assert_same(mml.Study.open(tmp_path), study)
    assert {"=mu", "@error"} < set(study.to_frame()) and study.to_frame()["method"][0] == "-m"
    (cells,) = csv.reader([",".join(map(csv_chunks._field, labels))])
    assert cells == [*(f"'{text}" for text in FORMULAS + VALUES), *WORDS, "-1", "('=a', 1)"]


@settings(derandomize=True, deadline=None)
@given(st.text("=+-@'\",; 1a\\", min_size=1))
def test_any_text_is_no_formula_and_can_be_read_back(text):
    ((cell,),) = csv.reader([csv_chunks._field(text)])
    assert not cell.strip().startswith(tuple("=+-@")) and cell.removeprefix("'") == text


def test_a_label_that_cannot_be_stored_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot be stored"):
        quick(methods={jax.numpy.mean: moments}, path=tmp_path)
    assert not chunks(tmp_path)


@pytest.mark.parametrize(
    ("error", "writes"),
    [(OSError(errno.ENOSPC, "full"), 0), (OSError(errno.ENOSPC, "full"), 3), (KeyboardInterrupt(), 2)],
)
def test_a_full_disk_or_an_interrupt_loses_no_chunk(tmp_path, monkeypatch, unbroken, error, writes):
    left = iter(range(writes))

    def fsync(descriptor):
        if next(left, None) is None:
            os.ftruncate(descriptor, 100)
            raise error

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(os, "fsync", fsync)
        quick(path=tmp_path, chunk_size=10)
    assert len(chunks(tmp_path)) == max(0, writes - 1)
    assert_same(quick(path=tmp_path, chunk_size=17), unbroken)


@pytest.mark.skipif(sys.platform == "win32", reason="there is no flock")
def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, unbroken):
    def flock(file, operation):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.warns(UserWarning, match="cannot be locked"):
        assert_same(quick(path=tmp_path), unbroken)


def test_a_second_run_on_a_busy_path_is_refused(tmp_path, monkeypatch, unbroken):
    add, refusals = store.Directory.add, []

    def add_and_intrude(self, span, content):
        add(self, span, content)
        with pytest.raises(ValueError, match="Another run") as refusal:
            quick(path=tmp_path, chunk_size=7)
        refusals.append(refusal)

    monkeypatch.setattr(store.Directory, "add", add_and_intrude)
    assert_same(quick(path=tmp_path, chunk_size=50), unbroken)
    assert len(refusals) == 2
