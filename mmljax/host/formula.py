"""The traceable calls, `fisher_information`, `message_length` and `solve`, which read data for the core."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from mmljax.core.binding import bind, up_to_date
from mmljax.core.dataset import Data, widen
from mmljax.core.errors import DataError, ModelError
from mmljax.core.formula import CheckedValue, fisher_matrix, weighted_length, with_index_check
from mmljax.core.model import Model, check_size
from mmljax.core.nesting import nested
from mmljax.core.optimise.objective import Problem
from mmljax.core.optimise.scoring import scoring
from mmljax.core.optimise.solve import Solution, minimise_formula
from mmljax.core.programs import compiled
from mmljax.core.settings import in_float64, standard_settings
from mmljax.core.status import EXPLANATIONS, Status
from mmljax.host.audit.likelihood import refuse_faults
from mmljax.host.data.covariates import in_callers_precision
from mmljax.host.data.groupings import groupings_of, with_labels
from mmljax.host.data.readers import reader_of, refuse_covariates
from mmljax.host.data.schema import Inputs, read_for, sized_for
from mmljax.host.data.stacks import one_table
from mmljax.host.sampling import through_readers


def _rows_without_data(model: Model, n: int | None) -> Data:
    n = 1 if n is None else n
    if jnp.ndim(n) or not (isinstance(n, jax.core.Tracer) or 0 < n < np.inf):
        raise DataError(f"`n` must be one positive number of observations, not {n!r}.")
    xp = jnp if isinstance(n, jax.core.Tracer) else np
    floats = jnp.result_type(float)
    return Data(None, None, xp.full(1, n, floats) if model.independent else np.ones(n, floats))


def read_traceable(model: Model, y: object, x: object, n: int | None = None) -> tuple[Model, Data]:
    """The built model, and a dataset with unit weights in the caller's precision. `y` may be None.

    Shapes are checked. Values are not, since they may be traced.
    """
    if (reader := reader_of(model)) and y is not None:
        refuse_covariates(x=x)
        read = reader.read(one_table(y, "`y`", reader.columns))
        model, y, x = read.model or model, read.y, read.x
    elif reader:
        (model,), x = through_readers([model], x)
    inputs = Inputs.of(y, with_labels(x, groupings_of(model)))
    model = sized_for(model, inputs.y, inputs.covariates, n)
    check_size(model.params)
    if y is None and x is None:
        data = _rows_without_data(model, n)
        return bind(model, data), data
    data = read_for(model, inputs, checked=False)
    rows = len(jax.tree.leaves(data)[0])
    if n is not None and n != rows:
        raise DataError(f"n={n}, but the data have {rows} rows. Leave `n` out.")
    floats = jnp.result_type(float)
    values = None if y is None else data.y.astype(floats)
    data = Data(values, in_callers_precision(data.x), np.ones(rows, floats))
    return bind(model, data), data


def _evaluated(
    function: Callable[..., CheckedValue], model: Model, theta: Mapping[str, ArrayLike], data: Data, seed: int
) -> Array:
    """Call `function`, compiled once for the model. A fault is raised if its value is known."""
    checked = model.layout.check(theta, "theta")
    with jax.ensure_compile_time_eval():
        known = {name: value for name, value in checked.items() if not isinstance(value, jax.core.Tracer)}
        model.layout.check_inside(known, "theta", edges=True)
    value, fault, mass = compiled(with_index_check, function, model)(checked, data, seed)
    status = Status.OK if isinstance(value, jax.core.Tracer) else Status(int(fault))
    if status is Status.UNREADABLE:
        raise DataError(
            "The model takes an index from `x` that is out of range. Codes must run from 0 to one less than "
            "the length of the array that they index."
        )
    if status is not Status.OK:
        raise ModelError(
            f"At these parameters {EXPLANATIONS[status]}. The total probability found was {float(mass):.8g}."
        )
    return value


def fisher_information(
    model: Model,
    theta: Mapping[str, ArrayLike],
    x: object = None,
    *,
    n: int | None = None,
    y: object = None,
    seed: int = 0,
) -> Array:
    """The Fisher information `F = E[s sᵀ]`, for the score `s`, as a `(p, p)` matrix.

    The coordinates are the user's, in the order of `params`: for a simplex its first `k - 1` elements, for a
    covariance its lower triangle by rows, and for a sphere an orthonormal tangent basis. It works under
    `jit`, `vmap` and `grad`, in the caller's precision. A model's own matrix is returned as it is, so that
    one that a fit has refused can be looked at.

    Args:
        model: The model.
        theta: The parameters, by name.
        x: Covariates. The information is that of all their rows.
        n: The number of observations, where there is no `x`. The default is 1.
        y: The data, for a model with `fisher="observed"`.
        seed: For the Monte Carlo route.

    Raises:
        ModelError: If the likelihood fails a self-check. Under a JAX transformation the result is NaN.
        DataError: If an index in `x` is out of range. Under a JAX transformation this too gives NaN.

    Examples:
        >>> import mmljax as mml
        >>> from jax.scipy import stats
        >>> model = mml.Model(
        ...     lambda theta: -theta["rate"],
        ...     lambda theta, y: stats.poisson.logpmf(y, theta["rate"]),
        ...     params={"rate": mml.positive()},
        ...     support=mml.counts(),
        ... )
        >>> print(f"{mml.fisher_information(model, {'rate': 4.0}, n=10)[0, 0]:.3f}")
        2.500
    """
    with standard_settings(), up_to_date(model):
        model, data = read_traceable(model, y, x, n)
        return _evaluated(fisher_matrix, model, theta, data, seed)


def message_length(
    model: Model, theta: Mapping[str, ArrayLike], y: object, x: object = None, *, seed: int = 0
) -> Array:
    """The MML87 formula at `theta`, in nits: `-log h + ½ log det F + (p/2) log κ_p - log f + p/2`.

    This is the bare formula of Wallace and Freeman (1987), which is -inf where `F` is singular. `fit` adds
    the safeguards. It works under `jit`, `vmap` and `grad`, in the caller's precision.

    Args:
        model: The model.
        theta: The parameters, by name.
        y, x: The observations and their covariates, with rows on the first axis.
        seed: For the Monte Carlo route.

    Raises:
        ModelError: If the likelihood fails a self-check. Under a JAX transformation the result is NaN.
        DataError: If an index in `x` is out of range. Under a JAX transformation this too gives NaN.
    """
    if y is None:
        raise DataError("A message length needs the data. Pass `y`.")
    with standard_settings(), up_to_date(model):
        model, data = read_traceable(model, y, x)
        length = _evaluated(weighted_length, model, theta, data, seed)
        if not isinstance(length, jax.core.Tracer) and refuse_faults not in model.cache:
            with in_float64():
                values, rows = widen(jax.device_get((model.layout.check(theta, "theta"), data)))
                refuse_faults(bind(model, rows), values, rows)
            model.cache[refuse_faults] = True
        return length


def solve(
    model: Model,
    y: object,
    x: object = None,
    *,
    init: Mapping[str, ArrayLike] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    seed: int = 0,
) -> Solution:
    """Minimise the bare MML87 formula, from one start, in the caller's precision.

    It works under `jax.jit` and `jax.vmap`. It has none of the safeguards of `fit`: the formula can have a
    minimum that no code reaches, so compare models by the lengths from `fit`.

    `params` and `mml87` can be differentiated, forwards or in reverse, with respect to `y`, `x` and any value
    that the model closes over. The derivatives are NaN unless the solve ends at a smooth interior minimum.

    Examples:
        >>> import jax, jax.numpy as jnp, mmljax as mml, numpyro.distributions as dist
        >>> coin = mml.Model.from_distributions({"p": dist.Beta(1, 1)}, lambda t: dist.Bernoulli(t["p"]))
        >>> tosses = jnp.array([[1, 0, 1, 1], [0, 0, 0, 0]])
        >>> [f"{p:.2f}" for p in jax.vmap(lambda y: mml.solve(coin, y).params["p"])(tosses)]
        ['0.70', '0.10']
    """
    optimizer = None if optimizer is scoring() else optimizer
    with standard_settings(), up_to_date(model):
        built, data = read_traceable(model, y, x)
        problem = Problem(built, "mml87", careful=True)
        values = built.layout.check({} if init is None else init, "init", partial=True)
        solution = compiled(minimise_formula, problem, optimizer)(data, seed, values)
        return solution._replace(params=nested(solution.params, built.params))
