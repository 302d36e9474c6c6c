"""The result of `simulate`, and its summary: means with their Monte Carlo errors, from one pass."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from mmljax.core.dataset import Frame, tree_take
from mmljax.core.observation import reading_of
from mmljax.core.rounding.censoring import ends_of
from mmljax.core.settings import in_float64
from mmljax.core.spaces import wrap
from mmljax.core.typing import Covariates
from mmljax.host.data.covariates import as_pandas
from mmljax.host.data.intervals import Intervals, between
from mmljax.host.fitting import whole_number
from mmljax.host.presentation import Presented
from mmljax.host.sampling import Sample, as_held
from mmljax.studies.job import Job
from mmljax.studies.store import ChunkStore, Directory
from mmljax.studies.table import Rows, Setting, Span, StudySchema, Words, evened, label_column, objects

ERRORS = ("bias", "mae", "mse", "coverage")
# A user's metric may not take these names, nor those of the errors.
_TAKEN = ("parameter", "replicates", "failures", "failure_rate", "mean", "sd", "stderr", "length", "kl")

Line = dict[str, object]

# The most numbers that are read at a time. A block's columns then stay in cache while they are summed.
BLOCK_NUMBERS = 2**19


class RunningMoments:
    """The mean and spread of each row of the blocks that are added. A NaN or an infinity is never skipped.

    Blocks are merged as in Chan, Golub and LeVeque (1983), "Algorithms for computing the sample variance".
    """

    def __init__(self) -> None:
        self.count = 0
        self._total = np.zeros(())
        self._squares = np.zeros(())

    def add(self, block: np.ndarray) -> None:
        block = np.ascontiguousarray(block, float)
        count = block.shape[1]
        total = block.sum(1)
        if count and self.count:
            between = (total / count - self.mean) ** 2 * count * self.count / (count + self.count)
            self._squares = self._squares + between
        deviations = block - total[:, None] / count
        self._squares = self._squares + np.square(deviations, out=deviations).sum(1)
        self._total = self._total + total
        self.count += count

    @property
    def mean(self) -> np.ndarray:
        return self._total / self.count

    @cached_property
    def sd(self) -> np.ndarray:
        """Ask for it only once every block has been added."""
        return np.sqrt(self._squares / (self.count - 1 if self.count > 1 else np.nan))

    def columns(self, names: Iterable[str], first: int = 0) -> Line:
        """The means from the `first` on, and their Monte Carlo errors, by these names."""
        columns: Line = {}
        for place, name in enumerate(names, first):
            columns[name] = float(self._total[place] / self.count)
            columns[f"{name}_mcse"] = float(self.sd[place] / np.sqrt(self.count))
        return columns


class _Tally:
    """One method's results at one setting and size."""

    def __init__(self, schema: StudySchema, n: int, column: int) -> None:
        self.schema = schema
        self.column = column
        self.rates = RunningMoments()
        # Over the sound replicates: the scores, and each statistic of the parameters.
        self.scores = RunningMoments()
        self.statistics: dict[str, RunningMoments] = defaultdict(RunningMoments)
        self.failures: Counter[tuple[str, int]] = Counter()
        # A parameter has a meaning only within its model, so estimates are not averaged across choices.
        absent = set(schema.absent[schema.sizes.index(n)])
        self.parameters = [] if schema.candidates else [p for p in schema.parameters if p not in absent]

    def _count_failures(self, status: Words, failed: np.ndarray) -> None:
        # One integer stands for each pair of a status and a candidate's place, which may be -1.
        width = len(self.schema.candidates or []) + 1
        counts = np.bincount(status.places.astype(int) * width + failed + 1)
        for pair in np.flatnonzero(counts).tolist():
            self.failures[status.names[pair // width], pair % width - 1] += int(counts[pair])

    def add(self, rows: Rows) -> None:
        schema = self.schema
        names = self.parameters
        ok = rows.ok[:, self.column]
        numbers = rows.numbers[..., self.column]
        if not ok.all():
            self._count_failures(rows.status[~ok, self.column], rows.failed[~ok, self.column])
            numbers = numbers.compress(ok, axis=1)
        is_chosen = rows.choice[:, self.column] == np.arange(len(schema.candidates or []))[:, None]
        self.rates.add(np.vstack([~ok, is_chosen]))
        self.scores.add(numbers[schema.places(["length", *["_kl"] * schema.has_truth, *schema.metrics])])
        angles = np.isin(names, schema.angles)
        estimates = numbers[schema.places(names)]
        if schema.has_truth:
            errors = estimates - numbers[schema.places(names, "true_")]
            errors[angles] = wrap(errors[angles])
            self.statistics["bias"].add(errors)
            self.statistics["mae"].add(abs(errors))
            self.statistics["mse"].add(errors**2)
            self.statistics["coverage"].add(numbers[schema.places(names, "_covered_")])
        estimates[angles] = np.nan
        self.statistics["mean"].add(estimates)
        self.statistics["stderr"].add(numbers[schema.places(names, "stderr_")])

    def records(self) -> list[Line]:
        """A record for each parameter, or just one if there are none."""
        schema = self.schema
        labels = schema.candidates or []
        # Labels such as 1 and "1" must not share a column.
        texts = {*map(str, labels), *(f"{label}_mcse" for label in labels)}
        show = str if len(texts) == 2 * len(labels) else repr
        rates = ["failure_rate", *(f"choice_{show(label)}" for label in labels)]
        taken = {*_TAKEN, *ERRORS, *rates}
        scores = ["length", *["kl"] * schema.has_truth]
        for name in schema.metrics:
            while name in taken or name.removesuffix("_mcse") in taken or f"{name}_mcse" in taken:
                name = f"metric_{name}"
            taken.add(name)
            scores.append(name)
        counts: Line = {"replicates": self.rates.count, "failures": self.failures.total()}
        shared = self.scores.columns(scores) | self.rates.columns(rates)
        records = []
        estimates = self.statistics["mean"]
        for place, name in enumerate(self.parameters):
            record = estimates.columns(["mean"], place) | {"sd": estimates.sd[place]}
            for statistic in ("stderr", *ERRORS * schema.has_truth):
                record |= self.statistics[statistic].columns([statistic], place)
            records.append({"parameter": name} | counts | record | shared)
        return records or [counts | shared]


def _as_given(x: Covariates) -> Covariates:
    if isinstance(x, Frame):
        return as_pandas(x)
    if isinstance(x, dict):
        return {name: _as_given(part) for name, part in x.items()}
    return None if x is None else np.array(x)


@dataclass(frozen=True, eq=False, repr=False)
class Study(Presented):
    """The result of `simulate`. Print it for a report. Stored rows stay on the disk until asked for.

    Attributes:
        replicates: The number at each setting and size.
        schema: What the rows mean: the settings, sizes, methods, candidates and parameters.
        job: How the replicates were made, or None for a study that was opened from its directory.
        is_outdated: Whether `simulate` returned stored rows that today's version of mmljax does not give.
    """

    replicates: int
    schema: StudySchema
    _store: ChunkStore
    job: Job | None = None
    is_outdated: bool = False

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, replicates: int | None = None) -> "Study":
        """A finished study from its directory, without the model; or the first `replicates` of any study."""
        store = Directory(Path(path).expanduser().absolute())
        schema = store.manifest.schema
        count = store.manifest.replicates if replicates is None else whole_number(replicates, "replicates", 1)
        if gaps := store.missing(*schema.first(count)):
            whole = min(gap.start for gap in gaps)
            raise ValueError(
                f"The study in {path} is {'damaged' if store.strays else 'unfinished'}: only the first "
                f"{whole:,} of {count:,} replicates are complete. Repeat the call of `simulate` to finish it"
                + (f", or pass replicates={whole}." if whole else ".")
            )
        return cls(count, schema, store)

    @property
    def settings(self) -> list[Setting]:
        """What each number in the `setting` column stands for: a dict of values, "prior" or "generate"."""
        return jax.tree.map(lambda value: value, self.schema.settings)

    def _blocks(self, *spans: Span) -> Iterator[tuple[Span, Rows]]:
        """The rows of these spans, or by default all of them, in blocks of an even size."""
        most = max(1, BLOCK_NUMBERS // (len(self.schema.methods) * (len(self.schema.numbers) + 8)))
        # Most chunks hold a power of two, and a block that lies within one needs no copy.
        size = 1 << (most.bit_length() - 1)
        for span in spans or self.schema.first(self.replicates):
            yield from zip(span.split(size), evened(self._store.read(span), size), strict=True)

    def to_frame(self, *, extras: bool = False) -> pd.DataFrame:
        """A row for each setting, size, replicate and method. `extras` adds the columns that start with _."""
        return self.schema.frame(list(self._blocks()), extras=extras)

    def frames(self, *, extras: bool = False) -> Iterator[pd.DataFrame]:
        """The rows of `to_frame`, a few megabytes at a time."""
        return (self.schema.frame([block], extras=extras) for block in self._blocks())

    @cached_property
    def _tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        schema = self.schema
        candidates = objects(schema.candidates or [])
        lines = []
        failures = []
        for span in schema.first(self.replicates):
            tallies = [_Tally(schema, span.n, column) for column in range(len(schema.methods))]
            with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
                for _, rows in self._blocks(span):
                    for tally in tallies:
                        tally.add(rows)
                for label, tally in zip(schema.methods, tallies, strict=True):
                    keys = {"setting": span.setting, "n": span.n, "method": label}
                    lines += [keys | record for record in tally.records()]
                    for (status, place), count in sorted(tally.failures.items()):
                        failures.append((*keys.values(), status, candidates[place], count))
        table = pd.DataFrame(lines)
        table["method"] = label_column([line["method"] for line in lines], np.arange(len(table)))
        columns = ["setting", "n", "method", "status", "candidate", "count"]
        counted = pd.DataFrame(failures, columns=columns, dtype=object)
        return table, counted.astype({"setting": int, "n": int, "count": int})

    def summary(self) -> pd.DataFrame:
        """A row for each setting, size, method and parameter. Each `*_mcse` is a Monte Carlo standard error.

        Rates of failure and of choice are over all the replicates, and other means over the `ok` ones.
        With `candidates` there is a row for each method, and none for parameters.
        """
        return self._tables[0].copy()

    def failures(self) -> pd.DataFrame:
        """How many replicates failed, by setting, size, method, status and the first candidate at fault."""
        return self._tables[1].copy()

    def dataset(
        self, replicate: int, *, setting: int = 0, n: int | None = None
    ) -> tuple[Sample | Intervals, Covariates]:
        """One replicate's `(y, x)`, drawn again. `x` may be None. `n` is needed if there are several."""
        job = self.job
        sizes = self.schema.sizes
        if job is None:
            raise ValueError(
                "Data are drawn again from the model, which a study that was opened does not have. Repeat "
                "the call of `simulate`, which fits nothing that is already stored."
            )
        limits = ("replicate", replicate, self.replicates), ("setting", setting, len(self.schema.settings))
        for name, value, end in limits:
            if whole_number(value, name, 0) >= end:
                raise ValueError(f"There is no {name} {value}: the study's are numbered from 0 to {end - 1}.")
        if n not in sizes and (n is not None or len(sizes) > 1):
            raise ValueError(f"`n` must be one of the study's sizes, {sizes}, not {n!r}.")
        span = Span(int(setting), int(n or sizes[0]), int(replicate), int(replicate) + 1)
        design = job.designs[span.n]
        with in_float64():
            drawn = job.draw(span)
            group = job.group(design.all_models[0], drawn)
            recorded = job.as_recorded(span, drawn).y[0]
        space = reading_of(group.model, group.example.x)
        x = tree_take(drawn.x, 0) if design.x is None else design.x
        if design.censor is not None:
            return between(*ends_of(recorded)), _as_given(x)
        return as_held(space, drawn.y[0], group.support.discrete), _as_given(x)

    def __repr__(self) -> str:
        schema = self.schema
        shape = f"replicates={self.replicates}, settings={len(schema.settings)}, n={schema.sizes}"
        return f"Study({shape}, methods={schema.methods})"
