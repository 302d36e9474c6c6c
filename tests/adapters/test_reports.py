"""The order and the numbers of reports, and what becomes of users' text in them."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest
from scipy import stats

import mmljax as mml
from mmljax.adapters.reports.page import Page, Table
from mmljax.adapters.reports.priors import prior_rows
from tests import zoo
from tests.studies.cases import NORMAL, quick

COUNTS = [2, 0, 3, 1, 4, 2]


def words(result):
    return " ".join(str(result).split())


def in_order(text, *parts):
    return re.search(".*".join(map(re.escape, parts)), text) is not None


def test_one_parameter_is_stated_to_the_root_of_twelve_over_f():
    fit = mml.fit(zoo.poisson(), COUNTS)
    width = np.sqrt(12 * fit.params["rate"] / len(COUNTS))
    order = (
        "Converged",
        "precision rate",
        f"{width:.3f}",
        "nits bits",
        "prior the model's own",
        "Fisher information",
    )
    assert in_order(words(fit), *order)
    assert fit.assertion == pytest.approx(-np.log(stats.expon.pdf(fit.params["rate"], scale=10) * width))


def test_uncorrelated_precisions_multiply_to_the_cell_that_the_assertion_pays_for():
    fit = mml.fit(NORMAL, COUNTS)
    density = stats.norm.pdf(fit.params["mu"], 0, 10) * stats.expon.pdf(fit.params["sd"], scale=10)
    assert fit.assertion == pytest.approx(-np.log(density * np.prod([*fit.precision.values()])))


def test_a_method_without_a_length_has_no_precision():
    fit = mml.fit(zoo.poisson(), COUNTS, method="ml")
    assert "precision" not in words(fit) and "prior not used" in words(fit)
    assert np.isnan(fit.precision["rate"])


def test_a_batch_has_the_same_order():
    fits = mml.fit_many(zoo.poisson(), [COUNTS])
    assert in_order(words(fits), "1 of 1", "median precision", "nits bits", "prior", "Fisher information")


def test_a_comparison_gives_the_best_message_in_parts():
    result = mml.compare({"a": zoo.poisson(), "b": zoo.poisson()}, COUNTS, prior={"a": 0.25, "b": 0.75})
    fit = result.fits["b"]
    assertion = fit.assertion - np.log(0.75)
    parts = f"assertion {assertion:.3f} {assertion / np.log(2):.3f} detail {fit.detail:.3f}"
    order = "'b' has the shortest", "precision rate", parts, "'a' 0.25, 'b' 0.75", "Fisher information"
    assert in_order(words(result), *order)


def test_a_plain_function_is_named():
    def weak(theta):
        """Flat in the rate."""
        return 0.0

    model = mml.Model(weak, lambda theta, y: 0.0, params={"rate": mml.positive()})
    assert prior_rows(model, None) == [("prior", "the model's own function `weak` (Flat in the rate)")]


def test_a_study_says_what_its_settings_are():
    assert in_order(words(quick(replicates=4)), "None failed", "bias", "setting 0 mu=1, sd=2")


def test_control_characters_and_wide_ones_keep_a_table_in_line():
    table = Table(("name", "n"), [("a\nb\x1b", "1"), ("身長", "2"), ("e\u0301\u202e", "3")])
    assert table.text().split("\n") == ["name      n", r"a\nb\x1b  1", "身長      2", "e\u0301\\u202e   3"]


def test_html_holds_the_users_text_as_text():
    hostile, tags, texts, parser = '<script>"&amp;$x$</td>', set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(Page(hostile, [hostile, Table([hostile], [[hostile]])]).html())
    assert texts == [hostile] * 4 and "script" not in tags
