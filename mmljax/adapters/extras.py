"""Optional packages, which are imported only when a feature needs them."""

import importlib
from types import ModuleType


def optional(module: str, extra: str, feature: str) -> ModuleType:
    """The module, or an error that names the extra which brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{feature} needs {module.partition('.')[0]}, which mmljax[{extra}] brings. In your clone of "
            f"mmljax, run: pip install '.[{extra}]'"
        ) from error
