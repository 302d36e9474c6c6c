"""Random automata of 3 to 10 states, against ALERGIA: how often each finds the true number, and the time."""

import time

import numpy as np
from aalpy.learning_algs import run_Alergia

import mmljax as mml
from mmljax.searches.automata.code import message_lengths

SEED = 7000
# For each number of sequences, the number of automata.
SIZES = {50: 40, 200: 40, 1000: 32, 5000: 16}
# ALERGIA is credited with whichever of these does best at each size. The second is its default.
EPSILONS = (0.5, 0.05, 0.005, "auto")
# An automaton is drawn again unless its sequences have about so many symbols.
SHORTEST, LONGEST = 3, 20
MINUTE = 60
# The number of single sequences, and the size of each.
WALKS = 14
LONG = 3000


def random_automaton(rng, states):
    """Each state has two to four arcs, of 2 to 5 symbols and the end, which is column 0."""
    width = rng.integers(3, 7)
    while True:
        targets = rng.integers(states, size=(states, width))
        chances = np.zeros((states, width))
        for row in chances:
            arcs = rng.choice(width, rng.integers(2, min(width, 4) + 1), replace=False)
            row[arcs] = rng.dirichlet(np.full(len(arcs), 3.0))
        steps = np.zeros((states, states))
        np.add.at(steps, (np.arange(states)[:, None], targets[:, 1:]), chances[:, 1:])
        if np.abs(np.linalg.eigvals(steps)).max() < 0.99:
            visits = np.linalg.inv(np.eye(states) - steps)[0]
            if visits.min() > 0.02 and SHORTEST < visits.sum() - 1 < LONGEST:
                return targets, chances


def drawn(rng, states, n):
    targets, chances = random_automaton(rng, states)
    bounds = chances.cumsum(1)
    sequences = [[] for _ in range(n)]
    walking = np.arange(n)
    at = np.zeros(n, int)
    while len(walking):
        symbols = (bounds[at] < rng.random((len(at), 1)) * bounds[at, -1:]).sum(1)
        goes_on = symbols > 0
        walking = walking[goes_on]
        at = targets[at, symbols][goes_on]
        for place, symbol in zip(walking.tolist(), symbols[goes_on].tolist(), strict=True):
            sequences[place].append(symbol)
    return sequences


def by_alergia(sequences, epsilon):
    """A Mealy machine with one input has its symbols on its arcs, as ours has. The end adds no state."""
    traces = [[("next", symbol) for symbol in [*sequence, 0]] for sequence in sequences]
    return len(run_Alergia(traces, "smm", epsilon).states)


def share(hits):
    return f"{hits.mean():.2f} ± {hits.std(ddof=1) / len(hits) ** 0.5:.2f}"


def automata():
    for n, count in SIZES.items():
        hits = []
        for problem in range(count):
            states = 3 + problem % 8
            sequences = drawn(np.random.default_rng([SEED, n, problem]), states, n)
            found = [mml.automaton(sequences).states, *(by_alergia(sequences, eps) for eps in EPSILONS)]
            hits.append(np.equal(found, states))
        ours, *peers = np.transpose(hits)
        best = np.argmax(np.mean(peers, 1))
        peer = f"ALERGIA, ε = {EPSILONS[best]}: {share(peers[best])}"
        ratio = f"{ours.sum() / peers[best].sum():.3g}" if peers[best].any() else ""
        work = f"true number of states, {count} automata (n={n:,})"
        yield work, share(ours), peer, ratio, "≥ 1", ours.sum() >= peers[best].sum()


def automata_time():
    """The slowest of four automata of 10 states."""
    seconds = []
    for problem in range(4):
        sequences = drawn(np.random.default_rng([SEED, problem]), 10, 10_000)
        start = time.process_time()
        mml.automaton(sequences)
        middle = time.process_time()
        by_alergia(sequences, 0.05)
        seconds.append((middle - start, time.process_time() - middle))
    ours, peer = np.max(seconds, 0)
    cells = f"{ours:.1f} s", f"ALERGIA: {peer:.1f} s", f"{peer / ours:.3g}", f"≤ {MINUTE} s"
    yield "automaton of 10 states (n=10,000)", *cells, ours <= MINUTE


def long_walk(rng, states):
    """One sequence that keeps visiting all of a machine's states, and the counts of its arcs."""
    targets, chances = random_automaton(rng, states)
    bounds = chances[:, 1:].cumsum(1)
    counts = np.zeros(chances.shape)
    state = 0
    sequence = []
    for uniform in rng.random(LONG):
        symbol = 1 + int((bounds[state] < uniform * bounds[state, -1]).sum())
        sequence.append(symbol)
        counts[state, symbol] += 1
        state = targets[state, symbol]
    counts[state, 0] += 1
    if counts.sum(1).min() < 0.02 * LONG:
        return long_walk(rng, states)
    return sequence, counts[:, counts.any(0)]


def automata_long():
    """How often the search misses a message that is known to exist."""
    misses = []
    for problem in range(WALKS):
        sequence, counts = long_walk(np.random.default_rng([SEED, LONG, problem]), 4 + problem % 7)
        misses.append(mml.automaton([sequence]).length > message_lengths(counts) + 1)
    work = f"messages over a nit longer than the true machine's (one sequence of {LONG:,})"
    yield work, f"{sum(misses)} of {WALKS}", "", "", "0", not any(misses)


BENCHMARKS = [automata, automata_long, automata_time]
