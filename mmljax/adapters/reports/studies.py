"""What a study says when it is printed."""

from mmljax.adapters.reports.page import Page, Table
from mmljax.host.presentation import page_of
from mmljax.studies.study import Study
from mmljax.studies.table import LEVEL

# The most lines of the summary that a report shows.
REPORT_LINES = 40


@page_of.register
def of_study(result: Study) -> Page:
    summary, failed, schema = result._tables[0], result._tables[1]["count"].sum(), result._schema
    total = result.replicates * len(schema.cells) * len(schema.methods)
    verdict = f"A study of {result.replicates:,} replicates at each setting and size. " + (
        f"{failed:,} of its {total:,} rows failed, and are left out of all but the rates: see failures()."
        if failed
        else "None failed."
    )
    keys = [name for name in ("setting", "n", "method", "parameter", "failures") if name in summary]
    hidden = {"failure_rate", "mae", *["mean"] * schema.has_truth}
    means = [name for name in summary if f"{name}_mcse" in summary and name not in hidden]
    lines = [
        [
            *(str(row[name]) for name in keys),
            *(f"{row[name]:.4g} ({row[name + '_mcse']:.2g})" for name in means),
        ]
        for row in summary.head(REPORT_LINES).to_dict("records")
    ]
    note = "Monte Carlo standard errors are in parentheses."
    note += f" Coverage is of {LEVEL:.0%} intervals." * ("coverage" in means)
    note += f" summary() has all {len(summary):,} lines." * (len(summary) > REPORT_LINES)
    return Page(verdict, [Table([*keys, *means], lines), note])
