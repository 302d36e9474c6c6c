"""Running a NumPyro program, to collect its sites and to refuse those that no model can stand for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from mmljax.core.distributions import innermost, of_length
from mmljax.core.errors import DataError, ModelError
from mmljax.core.jaxpr.recording import Recording
from mmljax.core.likelihood.base import without_computing
from mmljax.core.typing import Covariates, PyTree, UserFunction
from mmljax.core.user_code import accepts, declares, explained

# From a latent site's name and distribution to its value.
Choice = Callable[[str, Distribution], Array]
Shape = tuple[int, ...]


class Refusal(ModelError):
    """A statement that cannot be converted, whatever the shapes of the data."""


class Sites(NamedTuple):
    """One run of a program."""

    latent: dict[str, Distribution]  # In the order in which they are sampled.
    factors: dict[str, Array]  # The log-density that each `factor` adds.
    deterministic: dict[str, Array]
    likelihood: Distribution
    value: Array | None  # The observed site's `obs`.
    plated: bool  # Whether that site is in a plate.


def blank(row: PyTree, n: int) -> PyTree:
    """The shapes and types of `n` rows like this one, in the working precision."""
    canonical = jax.dtypes.canonicalize_dtype
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((n, *leaf.shape), canonical(leaf.dtype)), row)


def is_flat(distribution: Distribution) -> bool:
    """Whether it is one of NumPyro's two ways to write a flat prior."""
    inner = innermost(distribution)
    masked = isinstance(inner, dist.MaskedDistribution) and inner._mask is False
    return masked or isinstance(inner, dist.ImproperUniform)


def _names_within(result: PyTree) -> list[str]:
    """The sample sites in the result of NumPyro's `scan` or `cond`."""
    parts = jax.tree.leaves(result, is_leaf=lambda part: isinstance(getattr(part, "trace", None), dict))
    traces = [part.trace for part in parts if isinstance(getattr(part, "trace", None), dict)]
    return [name for trace in traces for name, site in trace.items() if site["type"] == "sample"]


class _Collector(Messenger):
    def __init__(self, observed: str, choose: Choice) -> None:
        super().__init__()
        self.observed = observed
        self.choose = choose
        self.latent: dict[str, Distribution] = {}
        self.factors: dict[str, Array] = {}
        self.deterministic: dict[str, Array] = {}
        self.data: dict[str, tuple[Distribution, Array | None, bool]] = {}

    def process_message(self, msg: dict[str, Any]) -> None:
        # The program is not a part of any other that happens to be running.
        msg["stop"] = True
        kind = msg["type"]
        name = msg.get("name")
        if kind in {"param", "mutable"}:
            raise Refusal(
                f"The site {name!r} is a numpyro.{kind}, which has no prior, so no message can state it. "
                "Make it a numpyro.sample with a prior, or a constant."
            )
        if kind == "plate" and msg["args"][1] not in {None, msg["args"][0]}:
            raise Refusal(
                f"The plate {name!r} subsamples, but a message codes every row. Remove its `subsample_size`."
            )
        if kind == "control_flow":
            msg["kwargs"]["rng_key"] = jax.random.key(0)
        if kind == "deterministic" and isinstance(msg["value"], Array | np.ndarray | np.number | float | int):
            self.deterministic[msg["name"]] = jnp.asarray(msg["value"], float)
        if kind == "sample":
            self._sample(msg["name"], msg)

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "control_flow" and (names := _names_within(msg["value"])):
            raise Refusal(
                f"The sites {names} are inside NumPyro's `scan` or `cond`, which cannot be converted. Sample "
                "them outside it, as arrays. For a series, see mml.Autoregression or independent=False."
            )

    def _sample(self, name: str, msg: dict[str, Any]) -> None:
        distribution = msg["fn"]
        scale = msg["scale"]
        if name in {*self.latent, *self.factors, *self.data}:
            raise Refusal(f"The program has two sites named {name!r}. Rename one.")
        if not isinstance(distribution, Distribution):
            raise Refusal(f"The site {name!r} needs a NumPyro distribution.")
        inner = innermost(distribution)
        is_data = msg["is_observed"] or name == self.observed
        scaled = scale is not None and (isinstance(scale, jax.core.Tracer) or np.any(np.asarray(scale) != 1))
        if scaled or (isinstance(inner, dist.MaskedDistribution) and (is_data or not is_flat(inner))):
            raise Refusal(
                f"The site {name!r} is {'scaled' if scaled else 'masked'}, so its density is not that of a "
                "code. Remove the handler. To repeat or leave out rows, pass `weights` to `fit`."
            )
        if isinstance(inner, dist.Unit):
            self.factors[name] = distribution.log_prob(msg["value"]).sum()
            return
        distribution = distribution.expand_by(msg["kwargs"].get("sample_shape", ()))
        if is_data:
            self.data[name] = distribution, msg["value"], bool(msg["cond_indep_stack"])
            msg["value"] = jnp.zeros(distribution.shape()) if msg["value"] is None else msg["value"]
            return
        if msg["value"] is not None or isinstance(inner, dist.Delta):
            raise Refusal(
                f"The latent site {name!r} is held at a value, by a handler or a Delta. Use "
                "numpyro.deterministic, or give it a prior and use the model's `fix`."
            )
        if getattr(distribution.support, "is_discrete", False):
            raise Refusal(
                f"The latent site {name!r} is discrete, and MML87 needs continuous parameters. Sum it out, "
                "as dist.MixtureSameFamily and mml.mixture do, or `compare` a model for each of its values."
            )
        msg["value"] = self.choose(name, distribution)
        self.latent[name] = distribution


class UserProgram:
    """A user's program, and the ways in which it is run."""

    def __init__(self, program: UserFunction, observed: str) -> None:
        if not callable(program):
            raise ModelError(f"`program` must be a function, not {type(program).__name__}.")
        if not isinstance(observed, str):
            raise ModelError(f"`observed` must be the name of one site, not {observed!r}.")
        self.program = program
        self.observed = observed
        self.keyword = observed if declares(program, observed) and not declares(program, "y") else "y"
        self.takes_x = accepts(program, 0, **{"x": None, self.keyword: None})
        if not (self.takes_x or accepts(program, 0, **{self.keyword: None})):
            raise ModelError(
                "The program must take the data as `y` and any covariates as `x`, and need no other "
                "argument. Wrap it, as in: lambda x=None, y=None: program(x['dose'], 3, obs=y)."
            )

    def run(self, choose: Choice, x: Covariates, y: Array | None) -> Sites:
        if x is not None and not self.takes_x:
            raise ModelError("`x` was given, but the program does not take it. Write it as (x=None, y=None).")

        def program(x: Covariates, y: Array | None) -> None:
            self.program(**{self.keyword: y}, **({"x": x} if self.takes_x else {}))

        collector = _Collector(self.observed, choose)
        try:
            with collector:
                explained("program", program, {"x": x, "y": y})
        except Refusal:
            raise
        except (ModelError, AttributeError, AssertionError, NotImplementedError) as error:
            last = [*collector.latent][-1:]
            where = f"after the site {last[0]!r}" if last else "before its first latent site"
            advice = " No `x` was given." if x is None and "NoneType" in str(error) else ""
            if isinstance(error.__cause__, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
                advice = " Sizes, such as a number of groups, must be constants or come from shapes."
            raise ModelError(f"The program stopped {where}. {error}{advice}") from error
        others = [name for name in collector.data if name != self.observed]
        if self.observed not in collector.data:
            advice = f"Pass observed={others[0]!r}." if others else "Give the data's site `obs=y`."
            raise Refusal(
                f"The program has no observed site {self.observed!r}. Its sites are "
                f"{[*collector.latent, *collector.factors, *others]}. {advice}"
            )
        if others:
            raise Refusal(
                f"The site {others[0]!r} is observed as well as {self.observed!r}, but a model has one `y`. "
                "Observe them in one site, or fit a model to each."
            )
        return Sites(
            collector.latent, collector.factors, collector.deterministic, *collector.data[self.observed]
        )

    def outline(self, x: Covariates, y: PyTree) -> tuple[dict[str, Shape], Shape, bool]:
        """The shapes of a program's latent sites and of its observed one, and whether that is in a plate."""

        def probe(value: Array, x: Covariates, y: Array | None) -> tuple[dict[str, Shape], Shape, bool]:
            sites = self.run(lambda _, prior: jnp.broadcast_to(value, prior.shape()), x, y)
            shapes = {name: prior.shape() for name, prior in sites.latent.items()}
            return shapes, of_length(sites.likelihood, None if y is None else len(y)).shape(), sites.plated

        return without_computing(probe, jax.ShapeDtypeStruct((), jnp.result_type(float)), x, y)

    def recording(self, x: Covariates, y: np.ndarray, n: int) -> Recording:
        """All that the program computes for `n` rows like `x` and `y`, by which a change is noticed."""

        def sites(value: Array, x: Covariates, y: Array) -> Sites:
            # Negation gives each site a variable of its own, so that the trace shows which is used where.
            return self.run(lambda _, prior: jnp.broadcast_to(-value, prior.shape()), x, y)

        return Recording(sites, jax.ShapeDtypeStruct((), jnp.result_type(float)), blank(x, n), blank(y, n))

    def over_rows(self, sites: Sites, shape: Shape) -> tuple[Distribution, Shape]:
        """The observed distribution without its wrappers, and the batch shape at which it describes `y`."""
        whole = of_length(sites.likelihood, shape[0])
        described = whole.shape()
        inner = innermost(whole)
        split = len(shape) - len(inner.event_shape)
        broadcasts = all(a in {1, b} for a, b in zip(described[::-1], shape[::-1], strict=False))
        if len(described) > len(shape) or not broadcasts or shape[split:] != inner.event_shape:
            raise DataError(
                f"The site {self.observed!r} describes data of shape {described}, but `y` has the shape "
                f"{shape}. Put the rows on the first axis, and take the size of their plate from `x` or `y`."
            )
        return inner, shape[:split]
