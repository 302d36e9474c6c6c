"""Compiled programs are kept until the process runs short of memory mappings."""

import sys
import weakref

import jax
import pytest

from mmljax.host.execution import programs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits mappings")


class Program:
    pass


@pytest.fixture
def machine(monkeypatch):
    """One with 100 mappings, of which each live program takes 10."""
    live, others = weakref.WeakSet(), [0]
    monkeypatch.setattr(programs, "_shelf", programs._Shelf())
    monkeypatch.setattr(programs, "mappings", lambda: (others[0] + 10 * len(live), 100))
    monkeypatch.setattr(jax, "clear_caches", lambda: None)

    def build():
        live.add(program := Program())
        assert programs.mappings()[0] <= 100
        return program

    return build, others


def test_any_number_of_programs_fit_and_a_dropped_one_is_built_again(machine):
    cache, (build, _) = {}, machine
    for name in range(30):
        assert programs.kept(cache, name, build) is programs.kept(cache, name, None)
    assert programs.kept(cache, 0, lambda: "again") == "again"


def test_mappings_that_are_not_ours_do_not_make_two_programs_drop_each_other(machine):
    cache, (build, others) = {}, machine
    others[0] = 85
    first = programs.kept(cache, "first", Program)
    programs.kept(cache, "second", build)
    assert programs.kept(cache, "first", None) is first
