"""Models that adapt to the data: by taking their shapes from them, or by ignoring their covariates."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from mmljax.core.dataset import example_row
from mmljax.core.errors import ModelError
from mmljax.core.likelihood.base import Likelihood
from mmljax.core.model import Model
from mmljax.core.recorded import clock, is_unchanging, unchanging
from mmljax.core.settings import in_float64
from mmljax.core.typing import Covariates, PyTree
from mmljax.core.user_code import accepts, declares


class Template(Model):
    """A model that is built for each form of data, as a regression is for its number of columns.

    It can be passed wherever a model can. A result's `model` is the one that was built.

    Args:
        build: `(y, x)` to a `Model`. The arguments are one row of zeros, to read shapes and column names
            from. `x` is None without covariates, and `y` when data are to be drawn. It is passed `n=`, the
            number of rows, if it declares it. It may return another `Template`, such as a `RowModel`.
        name: What reports call the model, if `build` gives it no name.

    Examples:
        >>> import mmljax as mml, numpyro.distributions as dist
        >>> def build(y, x):
        ...     prior = {"b": dist.Normal(0, 2.5).expand(x.shape)}
        ...     return mml.Model.from_distributions(prior, lambda t, x: dist.Bernoulli(logits=x @ t["b"]))
        >>> mml.sample(mml.Template(build), {"b": [50.0, -50.0]}, x=[[1, 0], [0, 1]])
        array([1, 0])
    """

    # Whether it is given `x` beside models that take none, in a comparison or a table.
    takes_covariates = True

    def __init__(self, build: Callable[..., Model], *, name: str | None = None) -> None:
        if not (callable(build) and (accepts(build, 2) or accepts(build, 2, n=1))):
            raise ModelError("A Template needs a function from `(y, x)` to a Model.")
        self.build = build
        self.name = name

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        leaves = jax.tree.leaves((y, x))
        n = leaves[0].shape[0] if leaves else n
        keywords = {"n": n} if declares(self.build, "n") else {}
        given = (y, x, n)
        y = None if y is None else np.zeros(y.shape[1:])
        x = example_row(x)
        rows, structure = jax.tree.flatten((y, x))
        order = tuple(x) if isinstance(x, dict) else ()
        key = (Template, structure, order, *keywords.values(), *((row.shape, row.dtype) for row in rows))
        # A user's function may read globals, so it builds its model again in each of the user's calls.
        if key not in self.cache or not (is_unchanging(self.build) or clock.is_now(self.cache[key, clock])):
            with jax.core.eval_context(), in_float64():
                model = self.build(y, x, **keywords)
            if not isinstance(model, Model):
                raise ModelError(f"A Template's function must return a Model, not {type(model).__name__}.")
            model = copy.copy(model) if isinstance(model, Template) else model
            model.name = model.name or self.name
            self.cache[key] = model
            self.cache[key, clock] = clock.now
        return self.cache[key].sized(*given)

    def for_params(self, params: Mapping[str, ArrayLike]) -> Model:
        """The model that draws data at these parameters, which may show the shapes to build it with."""
        return self

    def fix(self, /, **values: ArrayLike) -> Model:
        def build(y: PyTree, x: Covariates, **size: int) -> Model:
            return self.build(y, x, **size).fix(**values)

        values = copy.deepcopy(values)
        function = (lambda y, x, n: build(y, x, n=n)) if declares(self.build, "n") else build
        fixed = Template(function, name=self.name)
        if is_unchanging(self.build):
            unchanging(fixed.build)
        fixed.names_columns = self.names_columns
        fixed.groupings = self.groupings
        return fixed

    def __repr__(self) -> str:
        return f"Template({self.name or ''})"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This model takes its shapes from the data, so it has no {name!r} yet. Use a fit's `model`."
        )


def takes_covariates(model: Model) -> bool:
    if isinstance(model, Template):
        return model.takes_covariates
    if model.parent is not None:
        return takes_covariates(model.parent)
    return model.unrounded.takes_covariates


class _WithoutCovariates(Template):
    def __init__(self, template: Template) -> None:
        self.template = template
        self.name = template.name

    def sized(self, y: PyTree, x: Covariates, n: int | None = None) -> Model:
        return _ignoring_covariates(self.template.sized(y, None, n))


def _twin(model: Model) -> Model:
    """A copy that accepts covariates, and does not read them."""
    twin = model.restated(lambda theta: theta, lambda x: None)
    if isinstance(model.log_likelihood, Likelihood):
        restated = model.log_likelihood.restated(model.layout, lambda theta: theta, lambda x: None)
        twin.log_likelihood = (restated or model.log_likelihood).ignoring_covariates()
    twin.made_by(lambda binder: _twin(binder.model(model, binder.example._replace(x=None))))
    return twin


def _ignoring_covariates(model: Model) -> Model:
    if isinstance(model, Template):
        return _WithoutCovariates(model)
    if _ignoring_covariates not in model.cache:
        model.cache[_ignoring_covariates] = _twin(model)
    return model.cache[_ignoring_covariates]


def sharing_covariates(models: Iterable[Model]) -> list[Model]:
    """If some of the models take covariates, the others ignore them. If none does, `x` is still a mistake."""
    pairs = [(model, takes_covariates(model)) for model in models]
    mixed = any(takes for _, takes in pairs)
    return [_ignoring_covariates(model) if mixed and not takes else model for model, takes in pairs]
