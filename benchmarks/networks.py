"""Bayesian networks, against `pgmpy`'s hill climbing on the three standard networks that its wheel holds."""

import gzip
import time
from importlib.resources import files

import numpy as np
import pandas as pd
from pgmpy.base import DAG
from pgmpy.causal_discovery import HillClimbSearch
from pgmpy.readwrite import BIFReader

import mmljax as mml

# The datasets of each size. The peer takes many seconds on the larger networks.
REPLICATES = {"asia": 20, "child": 4, "alarm": 3}
SIZES = (500, 5000)
HELD_OUT = 10_000
SCORES = {"BIC": "bic-d", "BDeu": "bdeu"}
# The peers' tables are smoothed by whichever of these prior sample sizes does best on the held-out rows.
PRIOR_ROWS = (1, 5, 10)


def standard(name):
    packed = files("pgmpy") / "utils" / "example_models" / f"{name}.bif.gz"
    return BIFReader(string=gzip.decompress(packed.read_bytes()).decode()).get_model()


def drawn(model, n, seed):
    """Every column declares all its labels."""
    random = np.random.default_rng([n, seed])
    codes = {}
    while waiting := [cpd for cpd in model.get_cpds() if cpd.variable not in codes]:
        for cpd in waiting:
            if all(parent in codes for parent in cpd.variables[1:]):
                chances = np.moveaxis(cpd.values, 0, -1)[tuple(codes[parent] for parent in cpd.variables[1:])]
                codes[cpd.variable] = (random.random((n, 1)) > chances.cumsum(-1)[..., :-1]).sum(1)
    # Hill climbing breaks ties by the order of the columns, which must not give away the true one.
    names = random.permutation(sorted(codes)).tolist()
    return pd.DataFrame({name: pd.Categorical.from_codes(codes[name], model.states[name]) for name in names})


def timed(run):
    start = time.process_time()
    return run(), time.process_time() - start


def climbed(table, score):
    search = HillClimbSearch(scoring_method=score, return_type="dag", show_progress=False)
    return timed(lambda: list(search.fit(table).causal_graph_.edges()))


def wrong_edges(arcs, true_arcs):
    """The pairs that are joined differently in the two classes of equivalent networks."""
    one, other = (set(DAG(edges).to_pdag().edges()) for edges in (arcs, true_arcs))
    return len(set(map(frozenset, one ^ other)))


def held_out(arcs, table, new):
    """The mean log-likelihood of the `new` rows."""
    totals = np.zeros(len(PRIOR_ROWS))
    for child in table:
        family = [*(parent for parent, end in arcs if end == child), child]
        counts = np.zeros([len(table[name].cat.categories) for name in family])
        np.add.at(counts, tuple(table[name].cat.codes for name in family), 1)
        for place, rows in enumerate(PRIOR_ROWS):
            smoothed = counts + rows / counts.size
            logs = np.log(smoothed / smoothed.sum(-1, keepdims=True))
            totals[place] += logs[tuple(new[name].cat.codes for name in family)].mean()
    return totals.max()


def with_error(values, digits):
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.{digits}f}"


def time_row(work, ours, peers):
    """Beside the faster of the peers."""
    name = min(peers, key=peers.get)
    ratio = ours / peers[name]
    return (
        f"{work}: time",
        f"{ours:.2f} s",
        f"{name}: {peers[name]:.2f} s",
        f"{ratio:.2f}",
        "≤ 0.5",
        ratio <= 0.5,
    )


def network_quality():
    for name, replicates in REPLICATES.items():
        model = standard(name)
        new = drawn(model, HELD_OUT, 0)
        for n in SIZES:
            wrong, fitness = ({method: [] for method in ("ours", *SCORES)} for _ in range(2))
            for seed in range(replicates):
                table = drawn(model, n, seed)
                found = mml.network(table)
                wrong["ours"].append(wrong_edges(found.arcs, model.edges()))
                fitness["ours"].append(found.log_prob(new).mean())
                for method, score in SCORES.items():
                    arcs, _ = climbed(table, score)
                    wrong[method].append(wrong_edges(arcs, model.edges()))
                    fitness[method].append(held_out(arcs, table, new))
            for what, results, digits, sign, target in (
                ("wrong edges", wrong, 1, -1, "fewer"),
                ("held-out log-likelihood", fitness, 3, 1, "higher"),
            ):
                ours = results.pop("ours")
                peers = "; ".join(f"{method}: {with_error(own, digits)}" for method, own in results.items())
                is_met = all(sign * np.mean(ours) > sign * np.mean(own) for own in results.values())
                yield (
                    f"{name.upper()}, {n:,} rows: {what}",
                    with_error(ours, digits),
                    peers,
                    "",
                    target,
                    is_met,
                )


def network_time():
    for name in REPLICATES:
        model = standard(name)
        for n in SIZES:
            tables = [drawn(model, n, seed) for seed in range(5 if name == "asia" else 1)]
            ours = np.mean([timed(lambda table=table: mml.network(table))[1] for table in tables])
            peers = {
                method: np.mean([climbed(table, score)[1] for table in tables])
                for method, score in SCORES.items()
            }
            yield time_row(f"{name.upper()}, {n:,} rows", ours, peers)


BENCHMARKS = [network_quality, network_time]
