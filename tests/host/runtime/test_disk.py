"""The cache on disk saves compiling, holds no data, and costs only time when anything is wrong with it."""

import os
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.experimental.compilation_cache import compilation_cache

import mmljax as mml
from mmljax.core import programs
from mmljax.host.runtime import disk
from tests.counting import compilations

ROOT = Path(__file__).parents[3]
SCRIPT = """
import numpy as np, mmljax as mml
from tests.counting import compilations
x = np.random.default_rng(0).normal(size=(30, 2))
with compilations() as compiled:
    fit = mml.fit(mml.models.multivariate_normal(2), x)
print(len([name for name in compiled if "cholesky" not in name]), repr(fit.length))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, on disk and in memory."""
    monkeypatch.setenv(disk.VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(programs.cache, "programs", type(programs.cache.programs)())
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    yield disk.folder()
    jax.config.update("jax_compilation_cache_dir", before)
    compilation_cache.reset_cache()


def as_a_new_process(function=jnp.cumsum):
    """Whether it had to compile."""
    programs.cache.programs.clear()
    with compilations() as compiled:
        result = programs.compiled.closure(function, np.ones(3, np.float32))(np.ones(3, np.float32))
    assert np.array_equal(result, function(np.ones(3)))
    return bool(compiled)


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_prints_nothing(tmp_path):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("MMLJAX", "TF_", "JAX_C"))
    }
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", SCRIPT], cwd=ROOT, env=environment, capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert (first.stderr, second.stderr) == ("", "")
    assert int(first.stdout.split()[0]) > 0
    assert second.stdout.split() == ["0", first.stdout.split()[1]]
    if sys.platform != "win32":
        assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("mmljax/**/*"))


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:40] + b"x" + b[41:]])
def test_a_damaged_file_is_replaced(folder, damage):
    assert as_a_new_process() and not as_a_new_process()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert as_a_new_process() and not as_a_new_process()


def test_another_programs_file_is_not_taken_for_this_one(folder):
    as_a_new_process(jnp.cumprod)
    (other,) = folder.iterdir()
    as_a_new_process()
    (path,) = set(folder.iterdir()) - {other}
    other.replace(path)
    assert as_a_new_process()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
def test_nothing_is_loaded_that_others_could_have_written(folder):
    as_a_new_process()
    folder.chmod(0o777)
    assert as_a_new_process()
    folder.chmod(0o700)
    next(folder.iterdir()).chmod(0o666)
    assert as_a_new_process()


def test_a_cache_that_is_off_or_cannot_be_written_is_not_used(folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    for setting in ("off", str(tmp_path / "file" / "cache")):
        monkeypatch.setenv(disk.VARIABLE, setting)
        assert as_a_new_process() and as_a_new_process()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_nothing_is_saved_beside_jaxs_own_cache(folder, tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "jax"))
    as_a_new_process()
    assert not folder.exists()


def test_the_oldest_programs_make_room_and_other_files_stay(folder, monkeypatch):
    as_a_new_process(jnp.cumprod)
    (old,) = folder.iterdir()
    os.utime(old, (0, 0))
    (folder / "notes.txt").write_text("the user's")
    monkeypatch.setattr(disk, "MAX_BYTES", old.stat().st_size * 3 // 2)
    as_a_new_process()
    assert not old.exists() and (folder / "notes.txt").exists() and not as_a_new_process()


def test_no_file_holds_data_labels_or_closed_over_numbers(folder):
    random = np.random.default_rng(5)
    y, offsets, hidden, (centre, fixed, start) = random.normal(size=20), *random.normal(size=(3, 3))
    x = pd.DataFrame({"salary_of_staff": random.normal(size=20), "site": ["Greenwich", "Arecibo"] * 10})
    helper = jax.jit(lambda b: (b * hidden).sum())

    def model(mean):
        def likelihood(t, x):
            return dist.Normal(mean(t["b"]) * x["salary_of_staff"] + (x["site"] == "Arecibo") * t["c"], 1)

        prior = {"b": dist.Normal(centre, 1), "c": dist.Normal(0, 1)}
        return mml.Model.from_distributions(prior, likelihood, init={"b": start}).fix(c=fixed)

    mml.fit(model(lambda b: (b * offsets).sum()), y, x)
    assert len(list(folder.iterdir())) >= 3
    mml.fit(model(helper), y, x)
    numbers = [*y, *offsets, *hidden, centre, fixed, start, *x["salary_of_staff"]]
    secrets = [b"Arecibo", b"salary_of_staff", *(number.tobytes() for number in np.array(numbers))]
    for path in folder.iterdir():
        content = zlib.decompress(path.read_bytes()[32:])
        assert pickle.loads(content) and not [secret for secret in secrets if secret in content]
