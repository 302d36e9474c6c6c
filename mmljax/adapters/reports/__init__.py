"""Reports of results, as text and as HTML. Importing this registers them."""

from mmljax.adapters.reports import clusterings, comparisons, fits, searches, studies

__all__ = ["clusterings", "comparisons", "fits", "searches", "studies"]
