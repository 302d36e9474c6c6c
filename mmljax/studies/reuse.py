"""Whether the rows in a directory may be shown as those of a call of `simulate`, or added to by it."""

from collections.abc import Iterator

import numpy as np

from mmljax.core.model import Model
from mmljax.studies import divergence
from mmljax.studies.dispatch import Dispatcher
from mmljax.studies.fingerprint import difference, without_defaults
from mmljax.studies.store import Directory, Manifest
from mmljax.studies.table import Rows, Span, as_one

# Other hardware rounds differently, and a solver then stops at a slightly different point. A change this
# small, relative to a column's values, is far below any study's Monte Carlo error.
ROW_TOLERANCE = 1e-6
# Even where the code is known to be the same, the hardware or another library may not be. So this many
# replicates at each end of the stored ones are done again.
SPOT_CHECK = 16

# For each column, which rows differ from the stored ones. Each array has the axes (replicates, methods).
Changes = dict[str, np.ndarray]


def _has_only_defaults(model: Model) -> bool:
    """Whether its likelihood and all its priors are the catalogue's, which a release may revise."""
    if model.parent is not None:
        return _has_only_defaults(model.parent)
    if model.submodels and model.independent:
        return all(_has_only_defaults(part.model) for part in model.submodels)
    priors = [factor.log_density for factor in model.factors.values()] if model.factors else [model.log_prior]
    functions = [model.distribution_function or model.log_likelihood, *priors]
    return all(str(getattr(each, "__module__", None)).startswith("mmljax.models.") for each in functions)


def _changes(stored: Rows, fresh: Rows, names: list[str]) -> Changes:
    # A value that happens to be near zero is judged by the upper quartile of its column.
    sizes = np.where(np.isfinite(stored.numbers), np.abs(stored.numbers), 0)
    margins = ROW_TOLERANCE * np.quantile(sizes, 0.75, axis=1, keepdims=True)
    # The divergence of the truth from itself is rounding error alone.
    margins[np.array(names) == "_kl"] += divergence.ABSOLUTE
    differ = ~np.isclose(fresh.numbers, stored.numbers, ROW_TOLERANCE, margins, equal_nan=True)
    changes = {
        "status": stored.status.spelt() != fresh.status.spelt(),
        "choice": stored.choice != fresh.choice,
        "code": stored.code.spelt() != fresh.code.spelt(),
        "_failed": stored.failed != fresh.failed,
    }
    return changes | dict(zip(names, differ, strict=True))


class Reuse:
    """The checks of a stored study against a call. They write nothing.

    A fingerprint refuses most other calls at once. It cannot show that two are the same, since they may
    differ in a branch that no probe meets. Equal versions and traced programs do show it, and without them
    the stored rows are computed again.
    """

    def __init__(self, dispatcher: Dispatcher, store: Directory, given: Manifest) -> None:
        self._dispatcher = dispatcher
        self._job = dispatcher.job
        self._design = next(iter(self._job.written.values()))
        self._store = store
        self._given = given
        # Without its manifest, nothing says which code made the latest chunks.
        stored = store.manifest.code if store.has_manifest else {"versions": None, "programs": None}
        self._same_versions = stored["versions"] == given.code["versions"]
        self._same_programs = stored["programs"] == given.code["programs"] and stored["programs"] is not None

    def _refusal(self, fault: str) -> ValueError:
        return ValueError(
            f"{self._store.path} holds a different study: {fault}. Nothing was overwritten. Read it with "
            "Study.open(path), resume it with the original call and versions, or choose another `path`."
        )

    def _check_fingerprint(self) -> bool:
        """Refuse another call. Returns whether a release has revised the defaults of one of its models."""
        if changed := self._store.manifest.difference(self._given):
            raise self._refusal(f"this call differs in its {changed}")
        both = self._store.manifest.fingerprint, self._given.fingerprint
        changed = difference(*both)
        is_revised = changed is not None and both[0]["versions"] != both[1]["versions"]
        if is_revised:
            models = list(filter(_has_only_defaults, self._design.all_models))
            changed = difference(*(without_defaults(whole, self._design, models) for whole in both))
        if changed is not None:
            raise self._refusal(f"this call differs in its {changed}")
        return is_revised

    def _recomputed(self, spans: list[Span]) -> Iterator[tuple[Span, Changes, np.ndarray]]:
        """Each chunk's changes, and its irregular fits, which depend on the library's methods too."""
        for span, fresh, _ in self._dispatcher.run(spans, title="Checking the stored rows") if spans else ():
            assert isinstance(fresh, Rows)
            stored = as_one(list(self._store.read(span)))
            by_region = (stored.code.spelt() == "region") | (fresh.code.spelt() == "region")
            irregular = (stored.status.spelt() != "ok") | by_region
            yield span, _changes(stored, fresh, self._job.schema.numbers), irregular

    def _described(self, span: Span, changes: Changes) -> str | None:
        """One of the changes, in words, if there are any."""
        for name, flags in changes.items():
            if flags.any():
                replicate, method = np.argwhere(flags)[0]
                return (
                    f"{name!r} differs for the method {self._job.schema.methods[method]!r} in replicate "
                    f"{span.start + replicate} of setting {span.setting}, at n = {span.n}"
                )
        return None

    def _ends(self, cells: list[Span]) -> list[Span]:
        """The first and the last few stored replicates, at these settings and sizes."""
        ends = []
        for parts in filter(None, (self._store.held(cell) for cell in cells)):
            first = parts[0]._replace(stop=min(parts[0].stop, parts[0].start + SPOT_CHECK))
            last = parts[-1]._replace(start=max(parts[-1].start, parts[-1].stop - SPOT_CHECK, first.stop))
            ends += [span for span in (first, last) if span.size > 0]
        return ends

    def _first_change(self, spans: list[Span]) -> str | None:
        described = (self._described(span, changes) for span, changes, _ in self._recomputed(spans))
        return next(filter(None, described), None)

    def check_adding(self) -> None:
        """Refuse to add to rows that today's code does not give."""
        self._check_fingerprint()
        cells = self._job.spans
        if self._same_versions and self._same_programs:
            spans = self._ends([cell for cell in cells if self._store.missing(cell)])
        else:
            spans = [part for cell in cells for part in self._store.held(cell)]
        if change := self._first_change(spans):
            raise self._refusal(f"today's code does not give its rows, as {change}")

    def _unexplained(self, changes: Changes, may_move: np.ndarray) -> Changes:
        """The changes for which new versions do not account, and which the user's code may have made."""
        if self._same_versions:
            return changes
        schema = self._job.schema
        # Standard errors, intervals and divergences are the library's work, whoever made the estimate.
        results = ["status", "choice", "length", *schema.parameters]
        refitted = np.any([changes[name] for name in results], axis=0)
        by_name = [isinstance(method, str) for method in self._design.methods.values()]
        excused = refitted & by_name & may_move
        left = {name: changes[name] & ~excused for name in (*results, *schema.metrics)}
        return left | {f"true_{name}": changes[f"true_{name}"] for name in schema.parameters}

    def check_showing(self) -> str | None:
        """Refuse rows that other code of the user's made. Returns a change due to new versions, if any."""
        revised = self._check_fingerprint()
        if self._same_versions and self._same_programs:
            return None
        design = self._design
        generators = design.generate, design.draw_x, design.censor
        functions = (*generators, *design.methods.values(), *design.metrics.values())
        has_users_code = any(map(callable, functions)) or not all(map(_has_only_defaults, design.all_models))
        if not self._same_versions and (self._same_programs or not has_users_code):
            return self._first_change(self._ends(self._job.spans))
        outdated = None
        for span, changes, irregular in self._recomputed(self._job.spans):
            if change := self._described(span, self._unexplained(changes, revised | irregular)):
                raise self._refusal(f"today's code does not give its rows, as {change}")
            outdated = outdated or self._described(span, changes)
        return outdated
