"""A mixture's components are put in the order of the truth's."""

from itertools import permutations

import numpy as np

import mmljax as mml
from mmljax.core.binding import bind
from mmljax.core.dataset import Data
from mmljax.core.settings import in_float64
from mmljax.host.records import blank_estimates
from mmljax.studies.trial import relabelled, state_columns


def test_the_order_is_the_nearest_of_all_orders():
    with in_float64():
        model = bind(mml.mixture(mml.models.normal(), 3), Data(np.zeros(9), None, np.ones(9)))
        places = model.unrounded.exchangeable
        values, stderr, truth = np.random.default_rng(0).random((3, 200, places.size))
        values[0, 0] = np.nan
        fit = blank_estimates(200, model)._replace(values=values, stderr=stderr)
        ordered = relabelled(model, fit, model, truth)
    np.testing.assert_array_equal(ordered.values[0], values[0])
    orders = places[list(permutations(range(3)))]
    for row in range(1, 200):
        errors = (values[row, orders] - truth[row, places]) / np.median(stderr[row, places], axis=0)
        nearest = orders[(errors**2).sum((1, 2)).argmin()]
        np.testing.assert_array_equal(ordered.values[row, places], values[row, nearest])
        np.testing.assert_array_equal(ordered.stderr[row, places], stderr[row, nearest])


def test_hidden_states_take_their_transitions_with_them():
    with in_float64():
        model = bind(mml.hidden_markov(mml.models.poisson(), 3), Data(np.zeros(9), None, np.ones(9)))
        moves = np.random.default_rng(0).dirichlet(np.ones(3), 3)
        rates = np.array([1.0, 5.0, 9.0])
        truth = np.append(moves, rates)[None].repeat(6, 0)
        values = np.array(
            [np.append(moves[np.ix_(at, at)], rates[list(at)]) for at in permutations(range(3))]
        )
        fit = blank_estimates(6, model)._replace(values=values, stderr=np.ones_like(values))
        columns = state_columns(model, fit, model, truth)
    np.testing.assert_array_equal(np.take_along_axis(values, columns, 1), truth)
