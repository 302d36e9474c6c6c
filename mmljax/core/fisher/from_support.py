"""The Fisher information from a log-likelihood and its support, by summation or quadrature."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import set_current_trace
from jax.flatten_util import ravel_pytree

from mmljax.core.dataset import Data, over_blocks, tree_take
from mmljax.core.fisher.information import Information, Query, gram
from mmljax.core.jaxpr.split import SplitDensity
from mmljax.core.likelihood.base import Likelihood, computed_now, form_of
from mmljax.core.linalg import diagonal, select
from mmljax.core.quadrature.adaptive import MAX_PANELS, adaptive_rule
from mmljax.core.quadrature.integrand import FEW_VALUES, Integrand, Moments, is_summed_whole, whole_sum
from mmljax.core.quadrature.rules import NODES, STRICT, fixed_rule
from mmljax.core.spaces import Box, Categories, Space
from mmljax.core.spaces.base import is_traced
from mmljax.core.spaces.layout import Theta, jvp_columns
from mmljax.core.status import Status
from mmljax.core.typing import Covariates, PyTree

# The adaptive rule overstates its error. This also admits the rounding in a Poisson log-probability at 1e9.
TOLERANCE = 2e-5
# JAX's `betaln` misses by up to this much, which a fixed rule forgives where it may be the cause.
MISCOMPUTED = 5e-6
# In float32 the tolerances are this many rounding errors instead.
ROUNDING = 1e4
# An error is taken to be up to this many times its estimate.
SAFETY = 10
# A likelihood that does not decay has a mass above this, whose exact size is of no interest.
HUGE_MASS = 1e3

# The moments of a score, and their relative error.
_Integral = tuple[Moments, Array]


def is_integrable(space: Space | None) -> bool:
    """Whether summation or quadrature reaches this support."""
    return space is not None and space.shape == ()


def known_support(likelihood: Likelihood, x: Covariates) -> Space:
    """The support of one row of a likelihood that is known to have one."""
    space = likelihood.support_at(x)
    assert space is not None
    return space


def split(likelihood: Likelihood, space: Space, theta: Theta, x: Covariates) -> SplitDensity:
    """The log-likelihood, cut where `y` enters, for rows shaped like `x`."""
    y = jnp.zeros((), int if isinstance(space, Categories) else float)
    ends = [space.low, space.high] if type(space) is Box else [np.nan]
    sizes = {np.nan if is_traced(end) else abs(float(end)) for end in ends}
    positive = [name for name, domain, _, _ in likelihood.layout if np.all(domain.envelope().low >= 0)]
    is_y_positive = isinstance(space, Box) and not is_traced(space.low) and bool(space.low >= 0)
    cut = partial(SplitDensity, likelihood.log_prob, theta, y, x, is_y_positive=is_y_positive)
    return cut(translate=sizes == {np.inf}, rescale=sizes <= {0, np.inf}, positive=positive)


def density_of(likelihood: Likelihood, theta: Theta, x: Covariates) -> tuple[Integrand, Callable[..., Array]]:
    """One observation's density in its standard position, and the map from there to `y`."""
    cut = split(likelihood, known_support(likelihood, x), theta, x)
    crossing, carried = cut.head(theta, x)
    shift, scale = cut.placement(crossing)
    return cut.integrand(cut.standard(crossing), carried), lambda standard: shift + scale * standard


def differentiated_forwards(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, whose Jacobian is built in forward mode whichever mode the caller uses.

    Forward mode passes through adaptive loops, and lets an overflow at one node be masked at its output.
    `function` must close over no traced value.
    """
    leaves, structure = jax.tree.flatten(arguments)

    def flat(*leaves: Array) -> PyTree:
        return function(*jax.tree.unflatten(structure, leaves))

    def rule(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[PyTree, PyTree]:
        zero = [isinstance(t, SymbolicZero) or t.dtype == jax.dtypes.float0 for t in tangents]
        live = [i for i, is_zero in enumerate(zero) if not is_zero]
        vector, unravel = ravel_pytree([primals[i] for i in live])

        def of_vector(vector: Array) -> PyTree:
            changed = dict(zip(live, unravel(vector), strict=True))
            return flat(*(changed.get(i, primal) for i, primal in enumerate(primals)))

        value, jacobian = jvp_columns(of_vector, vector, jnp.eye(len(vector), dtype=vector.dtype))
        change = ravel_pytree([tangents[i] for i in live])[0]
        return value, jax.tree.map(lambda rows: (jnp.moveaxis(rows, 0, -1) * change).sum(-1), jacobian)

    wrapped = jax.custom_jvp(flat)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped(*leaves)


def traced_bounds(space: Space) -> dict[str, Array]:
    return {name: value for name, value in vars(space).items() if is_traced(value)}


def _careful_rule(space: Space, integrand: Integrand) -> _Integral:
    """The adaptive rule, unless it is in doubt at an edge that moves and the fixed rule is not.

    Much of the information then lies closer to the edge than floats can come. Only the fixed rule adds that.
    """
    adaptive = adaptive_rule(space, integrand)
    if integrand.margins is None or type(space) is not Box:
        return adaptive
    (mass, mean, second), error = fixed = fixed_rule(space, integrand)
    is_exact = (jnp.maximum(jnp.abs(mass - 1), error) <= STRICT) & jnp.all(
        mean**2 <= STRICT**2 * diagonal(second)
    )
    return select(is_exact & ~(adaptive[1] <= STRICT), fixed, adaptive)


def _row_moments(
    cut: SplitDensity, space: Space, crossing: list[Array], carried: list[Array], adaptive: bool
) -> _Integral:
    """The moments of the score in the crossing values."""

    def integrate(crossing: list[Array], carried: list[Array], bounds: dict[str, Array]) -> _Integral:
        rule = _careful_rule if adaptive else fixed_rule
        bounded = dataclasses.replace(space, **jax.lax.stop_gradient(bounds))  # type: ignore[type-var]
        return rule(bounded, cut.integrand(crossing, carried))

    if not is_summed_whole(space):
        return differentiated_forwards(integrate, cut.standard(crossing), carried, traced_bounds(space))

    def add_up(crossing: list[Array], carried: list[Array]) -> Moments:
        return whole_sum(space, cut.integrand(crossing, carried))

    if cut.size > FEW_VALUES:
        return add_up(crossing, carried), jnp.zeros(())
    # The zero stays outside: under `vmap`, JAX mishandles a constant result of a custom derivative.
    return differentiated_forwards(add_up, cut.standard(crossing), carried), jnp.zeros(())


def _constant_moments(
    likelihood: Likelihood, cut: SplitDensity, space: Space, x: Covariates, adaptive: bool
) -> _Integral:
    """The moments of a standard density that no parameter or covariate changes."""
    constants = cut.shaping_constants
    if traces := {value._trace for value in constants if is_traced(value)}:
        # The current trace may be a solver's loop. In the trace of its inputs, the integral runs only once.
        with set_current_trace(*traces) if len(traces) == 1 else nullcontext():
            return _row_moments(cut, space, *cut.constant_arguments(), adaptive)

    def by(rule: Callable[[Space, Integrand], _Integral]) -> _Integral:
        def integrate() -> _Integral:
            return rule(space, cut.integrand(*cut.constant_arguments()))

        key = (rule, repr(space), form_of(x), *(np.asarray(value).tobytes() for value in constants))
        if key not in likelihood.cache:
            likelihood.cache[key] = computed_now(integrate)
        return likelihood.cache[key]

    # Without traced inputs the moments are found once, and enter every program as numbers.
    (mass, mean, second), error = fixed = by(fixed_rule)
    is_exact = max(abs(mass - 1), error) <= STRICT and np.all(mean**2 <= STRICT**2 * np.diag(second))
    return jax.tree.map(jnp.asarray, by(adaptive_rule) if adaptive and not is_exact else fixed)


def allowed_error(dtype: np.dtype) -> float:
    return max(TOLERANCE, ROUNDING * float(jnp.finfo(dtype).eps))


def verdict(mass: Array, drift: Array, error: Array) -> Array:
    """The status of an exact or adaptive rule. The model is blamed only for what `error` cannot explain."""
    tolerance = allowed_error(mass.dtype)
    defect = jnp.abs(mass - 1)
    unnormalised = (defect > jnp.maximum(tolerance, SAFETY * error * mass)) | (mass > HUGE_MASS)
    moving = drift > jnp.maximum(SAFETY * tolerance, SAFETY * error)
    accurate = (defect <= tolerance) & (drift <= SAFETY * tolerance) & (error <= tolerance)
    fault = jnp.where(moving, Status.MOVING_SUPPORT.value, Status.INEXACT_FISHER.value)
    fault = jnp.where(unnormalised, Status.UNNORMALISED.value, fault)
    return jnp.where(accurate, Status.OK.value, fault).astype(int)


def _fixed_verdict(mass: Array, drift: Array, error: Array) -> Array:
    """A fixed rule never blames the model. What it doubts goes to the adaptive rule."""
    tolerance = max(STRICT, ROUNDING / SAFETY * float(jnp.finfo(mass.dtype).eps))
    defect = jnp.abs(mass - 1)
    is_complete = (error <= tolerance) & (defect <= tolerance + MISCOMPUTED)
    accurate = is_complete & (drift <= tolerance + SAFETY * defect)
    return jnp.where(accurate, Status.OK.value, Status.INEXACT_FISHER.value).astype(int)


class _Sums(NamedTuple):
    """What a block of rows adds. `drift` is the size of the mean score: zero, unless the support moves."""

    matrix: Array
    abs_diagonal: Array
    drift: Array
    least_mass: Array
    most_mass: Array
    error: Array


def from_support(likelihood: Likelihood, query: Query, data: Data, over: Space | None = None) -> Information:
    """The information by a sum or an integral over the support, or `over` a space that stands in for it."""
    theta = query.theta
    example = tree_take(data.x, 0)
    space = over or known_support(likelihood, example)
    cut = split(likelihood, space, theta, example)
    whole = is_summed_whole(space)
    q = cut.size
    p = query.tangents.shape[1]
    constant = cut.is_constant and not whole and not traced_bounds(space) and not likelihood.support_varies

    def row(x: Covariates) -> tuple[Array, Moments, Array]:
        """The Jacobian of the crossing values, the moments of their score, and the error of those."""

        def head(change: Array) -> list[Array]:
            return cut.head(likelihood.layout.displace(theta, change), x)[0]

        crossing, carried = cut.head(theta, x)
        _, changes = jvp_columns(head, jnp.zeros(len(query.tangents)), query.tangents)
        changes = cut.standardised(crossing, changes)
        jacobian = jax.vmap(lambda column: ravel_pytree(column)[0], axis_size=p)(changes).astype(float)
        if constant:
            return jacobian, *_constant_moments(likelihood, cut, space, example, query.adaptive)
        row_space = over or known_support(likelihood, x)
        return jacobian, *_row_moments(cut, row_space, crossing, carried, query.adaptive)

    def block(rows: Data) -> _Sums:
        if rows.x is None:
            parts = jax.tree.map(lambda part: part[..., None], row(None))
            weights = rows.weights.sum()[None]
        else:
            parts = jax.vmap(row, out_axes=-1)(rows.x)
            weights = rows.weights
        jacobian, (mass, mean, second), error = parts
        if q > FEW_VALUES:
            pulled = jnp.einsum("pan,abn->pbn", jacobian, second * weights)
        else:
            pulled = (jacobian[:, :, None] * (second * weights)).sum(1)
        matrix = gram(pulled, jacobian)
        jacobian, mass, mean, second, error = jax.lax.stop_gradient((jacobian, mass, mean, second, error))
        spread = (jnp.abs(jacobian) * jnp.sqrt(jax.vmap(diagonal, -1, -1)(second))).sum(1)
        abs_diagonal = diagonal(matrix) if q == 1 else (spread**2 * weights).sum(-1)
        # A whole sum is exact, and a support that sums to 1 cannot have moved.
        drift = jnp.zeros(p) if whole else (jnp.abs((jacobian * mean).sum(1)) * weights).sum(-1)
        if cut.thresholds.any():
            moved = (jnp.abs(jacobian[:, cut.thresholds]) * weights).sum((1, 2))
            drift = jnp.where((abs_diagonal == 0) & (moved > 0) & (not whole), jnp.inf, drift)
        return _Sums(matrix, abs_diagonal, drift, mass.min(), mass.max(), error.max())

    nodes = MAX_PANELS if query.adaptive else NODES
    if is_summed_whole(space):
        nodes = space.upper + 1
    by_row = cut.depends_on_row or likelihood.support_varies
    row_elements = p * (q + 1) + by_row * int(nodes) * (q + 1) ** (1 if whole and q > FEW_VALUES else 2)
    sums = over_blocks(block, data._replace(y=None), 0 if data.x is None else row_elements)
    least = sums.least_mass.min()
    most = sums.most_mass.max()
    mass = jnp.where(1 - least > most - 1, least, most)
    abs_diagonal = jax.lax.stop_gradient(sums.abs_diagonal.sum(0))
    spread = jnp.sqrt(abs_diagonal * data.weights.sum() + jnp.finfo(mass.dtype).tiny)
    drift = jnp.max(jnp.abs(sums.drift.sum(0)) / spread, initial=0)
    judge = verdict if whole or query.adaptive else _fixed_verdict
    return Information(sums.matrix.sum(0), abs_diagonal, judge(mass, drift, sums.error.max()), mass)
