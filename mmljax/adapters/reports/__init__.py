"""Reports of results, as text and as HTML. Importing this registers them."""

from mmljax.adapters.reports import automata, fits, networks, segments, summaries, terms, trees  # noqa: F401
