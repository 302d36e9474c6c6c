"""The spaces in which parameters and observations live."""

from mmljax.core.spaces.base import Box, Space
from mmljax.core.spaces.constrained import Circle, Covariance, Simplex, Sphere, wrap
from mmljax.core.spaces.constructors import (
    binary,
    categories,
    censored,
    circle,
    counts,
    covariance,
    interval,
    positive,
    real,
    simplex,
    sphere,
)
from mmljax.core.spaces.observations import Binary, Categories, Censored, Counts

__all__ = [
    "Binary",
    "Box",
    "Categories",
    "Censored",
    "Circle",
    "Counts",
    "Covariance",
    "Simplex",
    "Space",
    "Sphere",
    "binary",
    "categories",
    "censored",
    "circle",
    "counts",
    "covariance",
    "interval",
    "positive",
    "real",
    "simplex",
    "sphere",
    "wrap",
]
