"""The length of a message that states a machine, and then the sequences as walks through it.

`counts` has a row for each state and a column for each code: how often the walks take that arc.
"""

import math

import numpy as np
from scipy.special import gammaln

from mmljax.searches.automata.sequences import END
from mmljax.searches.subsets.base import TWO_PART, log_choose
from mmljax.searches.subsets.summed import dirichlet_evidence

# Each further state halves the prior probability.
PER_STATE = math.log(2)


def symbols_length(arcs: np.ndarray | int, width: int) -> np.ndarray:
    """A state says how many arcs it has, from 1 to `width`, and then which of the codes they bear."""
    return math.log(width) + log_choose(width, arcs)


def state_lengths(counts: np.ndarray) -> np.ndarray:
    """For each state: its arcs' symbols, their probabilities, and the choices made there. 0 if unvisited."""
    width = counts.shape[-1]
    rows = counts.reshape(-1, width)
    arities = np.count_nonzero(rows, 1)
    order = np.argsort(arities.astype(np.int16), kind="stable")
    ordered = rows[order]
    taken = ordered[ordered > 0]
    lengths = np.zeros(len(rows))
    states = np.bincount(arities, minlength=1)
    first = states[0]
    for arcs in (np.flatnonzero(states[1:]) + 1).tolist():
        own, taken = np.split(taken, [states[arcs] * arcs])
        stated = symbols_length(arcs, width) + TWO_PART * (arcs - 1)
        lengths[order[first : first + states[arcs]]] = stated + dirichlet_evidence(own.reshape(-1, arcs))
        first += states[arcs]
    return lengths.reshape(counts.shape[:-1])


def targeted(counts: np.ndarray) -> np.ndarray:
    """How many of each state's arcs name a target. An end has none."""
    return np.count_nonzero(counts[..., END + 1 :], -1)


def targets_length(states: np.ndarray | int, arcs: np.ndarray | int) -> np.ndarray:
    """The number of states, and each arc's target. Any order of the states after the first would serve."""
    return PER_STATE * states + arcs * np.log(states) - gammaln(states)


def sizes(counts: np.ndarray) -> np.ndarray:
    """The number of states that the walks visit."""
    return counts.any(-1).sum(-1)


def message_lengths(counts: np.ndarray) -> np.ndarray:
    return state_lengths(counts).sum(-1) + targets_length(sizes(counts), targeted(counts).sum(-1))


def structure_length(counts: np.ndarray) -> float:
    """The part of one machine's message that names its states and arcs."""
    symbols = symbols_length(np.count_nonzero(counts, 1), counts.shape[1]).sum()
    return float(symbols + targets_length(len(counts), targeted(counts).sum()))
