"""The hook by which a model brings its own code, where the MML87 formula or its dense solver will not do."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from mmljax.core.errors import ModelError
from mmljax.core.length import cell_edge
from mmljax.core.status import Status
from mmljax.core.typing import UserFunction


class Coded(NamedTuple):
    """What a `Code` finds for one dataset. A NaN in the estimate or its length marks a failure.

    Attributes:
        params: The estimate, by name.
        assertion, detail: The two parts of the message, in nits. Only "mml" and "mml87" report them.
        stderr: Standard errors for some or all of the parameters, by name. The others are NaN.
        covariance: In the coordinates of `fisher_information`, or packed. It is NaN if left out.
        mml87: The bare formula at `params`, if it has a meaning.
        region: Whether the length is that of the region code.
        status, steps: How an iteration ended, and how long it took.
        spread: Standard errors on the scale on which intervals are formed, the log or logit for a bounded
            parameter. By default they follow from `stderr`.
        error: The Monte Carlo standard error of the length.
        retry: Which of the code's `retries` is to take over, counting from 1; or 0.
        precision: The width of the cell to which the message rounds each value, by name. NaN if left out.
        quantiles: For the parameters that the code names, on the scale of `spread`, with a first axis for 23
            evenly spaced normal scores from -2.75 to 2.75. Intervals are read from them where they are given.
    """

    params: Mapping[str, Array]
    assertion: Array | float = math.nan
    detail: Array | float = math.nan
    stderr: Mapping[str, Array] | None = None
    covariance: Array | None = None
    mml87: Any = math.nan
    region: Array | bool = False
    status: Any = Status.OK.value
    steps: Array | int = 0
    spread: Mapping[str, Array] | None = None
    error: Array | float = 0.0
    retry: Array | int = 0
    precision: Mapping[str, Array] | None = None
    quantiles: Mapping[str, Array] | None = None

    def on_lattice(self, p: int) -> "Coded":
        """With the precisions of a cell for `p` parameters that is shaped like their covariance."""
        stderr = self.stderr or {}
        return self._replace(precision={name: part * cell_edge(p) for name, part in stderr.items()})


class Packing(NamedTuple):
    """A compact form of a large covariance: so many columns, and a JAX function from them to the matrix."""

    columns: int
    unpack: Callable[[Array], Array]


class Groundwork(NamedTuple):
    """Work that the codes of several models share, so that it is compiled once for them all.

    Attributes:
        model: It keeps the compiled function, which is passed its `scales=`.
        function: Like a code's `estimate`, but it may return any arrays. It is passed `setting=` too.
        setting: A number that tells the codes apart. It is traced.
    """

    model: Any
    function: UserFunction
    setting: float


class Code(NamedTuple):
    """A model's own way to estimate its parameters and measure its message.

    Attributes:
        name: What a fit reports as its `code`.
        estimate: A JAX function from `(y, weights)` or `(y, weights, x)` to a `Coded`. A row of weight zero
            is padding, and must not count. It is passed `method=`, `scales=` and `key=` if it declares them,
            and likewise `accuracy=`, in the shape of a row, if the user gives one.
        methods: The methods of `fit` that it serves. The others are refused.
        fisher: What a report says of the Fisher information.
        retries: Costlier functions like `estimate`, each compiled and run only for the datasets that an
            earlier one hands to it. They are passed `last=`, that one's `Coded`, if they declare it.
        packing: The form of `Coded.covariance`, if that is not the matrix itself.
        groundwork: Done first, and its result passed to `estimate` as `last=`.
        quantiles: The parameters for which it may give `Coded.quantiles`.
    """

    name: str
    estimate: UserFunction
    methods: tuple[str, ...] = ("mml",)
    fisher: str = "not used: the model brings its own code"
    retries: tuple[UserFunction, ...] = ()
    packing: Packing | None = None
    groundwork: Groundwork | None = None
    quantiles: tuple[str, ...] = ()

    @property
    def minimises_formula(self) -> bool:
        """Nothing is assumed of a user's code. `CodeInfo` explains the flag."""
        return False


@dataclass(frozen=True, kw_only=True)
class CodeInfo:
    """What results and reports know of a `Fitter`. Most attributes are those of the same names in `Code`."""

    name: str
    methods: tuple[str, ...]
    fisher: str = ""
    packing: Packing | None = None
    quantiles: tuple[str, ...] = ()
    # Whether it minimises the model's ordinary formula, so that the dense solver describes its fits too.
    minimises_formula: bool = False
    # Whether such a model is small enough for its results to find their uncertainty as dense fits do.
    is_dense: bool = False
    # Whether it falls back on restarts and regions as the dense fitter does, and so returns their records.
    has_regions: bool = False


def check_code(code: object) -> None:
    if isinstance(code, CodeInfo):
        return
    if not (isinstance(code, Code) and all(map(callable, (code.estimate, *code.retries)))):
        raise ModelError(f"`code` must be an mml.Code(name, function), not {code!r}.")
    # The name is a field of a stored study's files.
    if not (isinstance(code.name, str) and code.name.isidentifier()) or code.name in {"none", "region"}:
        raise ModelError(
            f'A code\'s name must be one word, other than "none" and "region", not {code.name!r}.'
        )
