"""What a report says of the checks of a fit: nothing, unless one objects or none could be made."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from mmljax.adapters.reports.page import more
from mmljax.host.results import Fit

# More findings than this, as a wide table may have, would bury the estimates.
MAX_FINDINGS = 6


class Checked(NamedTuple):
    """A paragraph for each finding; or, if there were no checks, a row for the table of facts."""

    paragraphs: list[str]
    facts: list[tuple[str, str]]


# A fit remembers its checks, but not that they failed.
_unchecked: WeakKeyDictionary[Fit, Checked] = WeakKeyDictionary()


def checked(fit: Fit) -> Checked:
    if fit in _unchecked:
        return _unchecked[fit]
    try:
        checks = fit.checks()
    except Exception:
        # The checks run a user's functions in new ways, and no fault in those may cost the user the report.
        return _unchecked.setdefault(fit, Checked([], [("checks of fit", "none; checks() says why")]))
    has_columns = checks["column"].nunique() > 1
    found = checks[checks["finding"] != ""]
    paragraphs = [
        f"Column {row.column!r}: " * has_columns + f"{row.finding} {row.advice}"
        for row in found.head(MAX_FINDINGS).itertuples()
    ]
    return Checked([*filter(None, [*paragraphs, more(len(found) - MAX_FINDINGS, ", in checks()")])], [])
