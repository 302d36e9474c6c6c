"""`deadlock_free`, under the name that its callers are leaving."""

from mmljax.core.tracing.factorisations import deadlock_free as rewritten

__all__ = ["rewritten"]
