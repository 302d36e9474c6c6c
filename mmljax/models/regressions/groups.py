"""The random effects of a regression: which there are, their parameters, and their term of the predictor."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import block_diag

from mmljax.core.effects.groups import labels_in
from mmljax.core.errors import ModelError
from mmljax.core.model import Titles
from mmljax.core.spaces import Space, correlation, positive
from mmljax.core.spaces.layout import Theta
from mmljax.core.typing import Covariates
from mmljax.models.columns import Columns
from mmljax.models.regressions.covariances import cholesky
from mmljax.models.regressions.multinomial import contrasts


class Grouping(NamedTuple):
    """The random effects that the labels of one column share, as ``(1 + days | subject)`` states them.

    The effects of one `Grouping` are correlated. Several with the same `by` are independent of one another.
    """

    by: str
    """The column of `x` that holds the labels."""
    columns: tuple[str, ...] = ()
    """The numeric columns of `x` that have a random slope."""
    intercept: bool = True
    """Whether there is a random intercept."""


def check_groupings(groups: Sequence[Grouping]) -> None:
    """Refuse what is wrong whatever the data."""
    for grouping in groups:
        is_grouping = isinstance(grouping, Grouping) and isinstance(grouping.by, str)
        if not is_grouping or isinstance(grouping.columns, str):
            raise ModelError(f"Each of `groups` must be like Grouping('site', ('dose',)), not {grouping!r}.")
        if not (grouping.intercept or grouping.columns):
            raise ModelError(f"The groups of {grouping.by!r} have neither a random intercept nor a slope.")
    terms = Counter(
        (by, term) for by, columns, intercept in groups for term in [None] * intercept + [*columns]
    )
    for (by, term), count in terms.items():
        if count > 1:
            what = "a random intercept" if term is None else f"a random slope of {term!r}"
            raise ModelError(
                f"The groups of {by!r} have {what} twice. A slope brings an intercept with it, unless it is "
                "written as (0 + x | g)."
            )


class Block(NamedTuple):
    """Effects that are correlated. `correlation` names their parameter, if there are several."""

    intercept: bool
    columns: Columns
    correlation: str

    @property
    def names(self) -> list[str]:
        return ["intercept"] * self.intercept + list(map(str, self.columns.names))

    @property
    def size(self) -> int:
        return len(self.names)

    def table(self, x: Covariates, rows: tuple[int, ...]) -> Array:
        """What multiplies each effect."""
        return jnp.concatenate([jnp.ones((*rows, int(self.intercept))), self.columns.table(x, rows, jnp)], -1)

    def correlations(self, theta: Theta) -> Array:
        return theta[self.correlation] if self.size > 1 else jnp.ones((1, 1))


@dataclass(frozen=True)
class Effects:
    """All the effects of one grouping, in independent `blocks`."""

    by: str
    blocks: tuple[Block, ...]

    @classmethod
    def of(cls, groups: Sequence[Grouping], x: Covariates) -> tuple["Effects", ...]:
        """Those of each grouping, for covariates whose rows are like `x`."""
        blocks: dict[str, list[Block]] = {}
        for by, names, intercept in groups:
            earlier = sum(block.size > 1 for block in blocks.setdefault(by, []))
            name = f"correlation_{by}" + (f"_{earlier + 1}" if earlier else "")
            blocks[by].append(Block(intercept, Columns(x, tuple(names), intercept, argument="groups"), name))
        return tuple(cls(by, tuple(found)) for by, found in blocks.items())

    @property
    def sd(self) -> str:
        """The name of the parameter that holds their standard deviations."""
        return f"sd_{self.by}"

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for block in self.blocks for name in block.names)

    @property
    def shape(self) -> tuple[int, ...]:
        """A lone intercept is a scalar."""
        return () if len(self.names) == 1 and self.blocks[0].intercept else (len(self.names),)

    @property
    def correlated(self) -> list[Block]:
        return [block for block in self.blocks if block.size > 1]

    @property
    def params(self) -> dict[str, Space]:
        return {self.sd: positive(self.shape)} | {b.correlation: correlation(b.size) for b in self.correlated}

    @property
    def titles(self) -> Titles:
        matrices = {b.correlation: dict.fromkeys((-2, -1), tuple(b.names)) for b in self.correlated}
        return {self.sd: self.names, **matrices}

    def labels(self, x: Covariates) -> Array:
        return jnp.asarray(labels_in(x, self.by))

    def deviations(self, theta: Theta) -> list[Array]:
        """Those of each block."""
        ends = accumulate((block.size for block in self.blocks), initial=0)
        return [jnp.ravel(theta[self.sd])[start:stop] for start, stop in pairwise(ends)]

    def factors(self, theta: Theta) -> list[Array]:
        """The lower factor of each block's covariance."""
        pairs = zip(self.deviations(theta), self.blocks, strict=True)
        return [sd[:, None] * (cholesky(b.correlations(theta)) if b.size > 1 else 1) for sd, b in pairs]

    def distribution(self, theta: Theta, predictors: tuple[int, ...]) -> dist.Distribution:
        """That of one group's effects on `predictors` of this shape. Several are a multinomial's log-odds."""
        if not (self.correlated or predictors):
            return dist.Normal(0.0, theta[self.sd])
        factor = block_diag(*self.factors(theta))
        factor = jnp.kron(contrasts(*predictors), factor) if predictors else factor
        return dist.MultivariateNormal(jnp.zeros(len(factor)), scale_tril=factor)

    def term(self, value: Array, x: Covariates, predictors: tuple[int, ...]) -> Array:
        """What effects of this `value` add to the predictors of one row."""
        row = jnp.concatenate([block.table(x, ()) for block in self.blocks])
        return (value.reshape(*predictors, -1) * row).sum(-1)
