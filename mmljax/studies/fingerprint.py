"""Whether two calls of `simulate` are the same study, in any process and under any version of JAX.

Equal digests of their programs show that they are. Numbers that differ, at the probes or among the constants,
show that they are not.
"""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend.core import Literal, jaxpr_as_fun
from jax.typing import ArrayLike

from mmljax.core.binding import BoundModel
from mmljax.core.dataset import Frame, Levels, tree_take
from mmljax.core.digest import digest_of
from mmljax.core.errors import ModelError
from mmljax.core.fisher.information import Route
from mmljax.core.jaxpr.graph import Graph
from mmljax.core.jaxpr.primitives import nested_equations, nested_jaxprs
from mmljax.core.jaxpr.recording import Recording
from mmljax.core.model import Model
from mmljax.core.programs import compiled
from mmljax.core.typing import PyTree
from mmljax.studies.design import Design, Drawn
from mmljax.studies.job import Job, ProbePoint, model_name
from mmljax.studies.table import Span

# How far each probe's parameters are moved. Much further out, rounding errors would differ between versions.
SCALES = np.tile([0.03, 0.3, 1.0, 2.0], 2)
# Compilers round differently, and sums of large terms magnify it.
VALUE_TOLERANCE = 1e-8
# A constant is at most a few NumPy operations away from the source.
CONSTANT_TOLERANCE = 1e-13

# An array's size and its counts of NaN, inf and -inf; a weighted sum of the rest; and the size of its terms.
Sketch = list[Any]
# What `fingerprint` returns, as it is stored.
Fingerprint = dict[str, Any]


def _nested_constants(parameters: dict[str, object]) -> Iterator[ArrayLike]:
    # An integer power is the one number that JAX keeps among an operation's parameters.
    power = parameters.get("y")
    if isinstance(power, int):
        yield power
    for program in nested_jaxprs(parameters):
        yield from getattr(program, "consts", ())
        for equation in program.eqns:
            yield from (variable.val for variable in equation.invars if isinstance(variable, Literal))
            yield from _nested_constants(equation.params)
        results = getattr(program, "jaxpr", program).outvars
        yield from (variable.val for variable in results if isinstance(variable, Literal))


def _as_bytes(constant: ArrayLike) -> bytes:
    is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(constant) if is_key else constant)
    return (np.stack([array.real, array.imag]) if np.iscomplexobj(array) else array).astype(float).tobytes()


def _constants(recording: Recording) -> list[Sketch]:
    """The distinct arrays on which the result depends. A loop over a set meets them in no fixed order."""
    inputs = (jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in recording.jaxpr.in_avals)
    program = Graph(jaxpr_as_fun(recording.jaxpr), *inputs)
    used = {*(value for operation in program.operations for value in operation.inputs), *program.results}
    constants = [constant for value, constant in program.constants.items() if value in used]
    for operation in program.operations:
        constants += _nested_constants(operation.equation.params)
    return sorted(_sketch(np.frombuffer(constant)) for constant in dict.fromkeys(map(_as_bytes, constants)))


def _sketch(array: ArrayLike) -> Sketch:
    values = np.asarray(array, float).ravel()
    weights = np.random.RandomState(0).uniform(1, 2, len(values))
    finite = np.isfinite(values)
    odd = [int(flags.sum()) for flags in (np.isnan(values), values == np.inf, values == -np.inf)]
    # The tails are squeezed so that one huge value does not hide a change in the others.
    terms = np.arcsinh(values[finite]) * weights[finite]
    return [[len(values), *odd], float(terms.sum()), float(np.abs(terms).sum())]


def _agree(these: list[Sketch], those: list[Sketch], tolerance: float) -> bool:
    return len(these) == len(those) and all(
        counts == other_counts and abs(total - other_total) <= tolerance * max(size, other_size)
        for (counts, total, size), (other_counts, other_total, other_size) in zip(these, those, strict=True)
    )


@cache
def _versions() -> list[str]:
    source = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(file.read_bytes())
    return [jax.__version__, numpyro.__version__, source.hexdigest()[:16]]


def _form(model: Model) -> list[object]:
    likelihood = model.unrounded
    kinds = {name: repr(space).partition("(")[0] for name, space in model.params.items()}
    spaces = [[name, kinds[name], list(space.shape)] for name, space in model.params.items()]
    fisher = {Route.FUNCTION: "function", Route.OBSERVED: "observed", None: None}[likelihood.declared_route]
    code = model.code and model.code.name
    return [spaces, model.independent, fisher, code, likelihood.has_sampler, likelihood.has_distribution]


def _values(job: Job, n: int, probed: bool) -> dict[str, list[Sketch]]:
    """Sketches of the first few replicates, and of what each of the user's functions gives on them."""
    design = job.designs[n]
    count = len(SCALES)
    drawn = job.draw(Span(0, n, 0, count))
    noise = np.random.RandomState(0).standard_normal((design.largest, count)).T
    results: dict[str, PyTree] = {"generated data": drawn}

    def point(index: int) -> ProbePoint:
        truth, y, x = tree_take(drawn, index)
        replicate = Drawn(truth, y.reshape(job.examples[n].y.shape), x if design.x is None else design.x)
        from_truth = np.bool_(index < count // 2)
        return ProbePoint(np.int64(index), noise[index] * SCALES[index], from_truth, replicate)

    for name, recording in job.probes[n].items() if probed else ():
        program = compiled(Recording.__call__, recording, thorough=False)
        values = [program(point(index)) for index in range(count)]
        results[name] = jax.tree.map(lambda *leaves: np.stack(leaves), *values)
    return {name: [_sketch(leaf) for leaf in jax.tree.leaves(tree)] for name, tree in results.items()}


def _over_sizes(sketches: list[dict[str, list[Sketch]]]) -> dict[str, list[Sketch]]:
    """Join the sketches of all sizes. Functions that agree at one may differ at another."""
    return {name: [sketch for at_size in sketches for sketch in at_size[name]] for name in sketches[0]}


def _programs(job: Job) -> str | None:
    """One digest of all that the study computes, in every branch. It is None if some of that is unknown."""
    models = [cast(BoundModel, model) for design in job.designs.values() for model in design.all_models]
    recordings = [recording for at_size in job.probes.values() for recording in at_size.values()]
    if any(model.identity.is_opaque for model in models) or any(r.identity.is_opaque for r in recordings):
        return None
    constants = [*recordings, *(part for model in models for part in model.constants)]
    return digest_of([model.digest for model in models], [part.exact_digest for part in constants])


def fingerprint(job: Job, *, probed: bool = True) -> Fingerprint:
    """What decides a study's rows, beside its schema, in JSON's types. Only `probed` runs the probes."""
    design = job.design
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(design.x):
        digest.update(repr(([getattr(step, "key", None) for step in path], leaf.shape)).encode())
        digest.update(np.ascontiguousarray(leaf, "<f8").data)
    digest.update(repr([str(name) for name in getattr(design.x, "columns", ())]).encode())
    for kind in design.x.kinds if isinstance(design.x, Frame) else ():
        digest.update(repr(kind.labels if isinstance(kind, Levels) else None).encode())
    constants = [{name: _constants(probe) for name, probe in at.items()} for at in job.probes.values()]
    return {
        "exact": {
            "seed": design.seed,
            "x": digest.hexdigest(),
            "methods": [method if isinstance(method, str) else None for method in design.methods.values()],
            "model": [_form(model) for model in design.all_models],
        },
        "values": _over_sizes([_values(job, n, probed) for n in design.sizes]),
        "versions": _versions(),
        "programs": _programs(job) if probed else None,
        "constants": _over_sizes(constants),
    }


def difference(stored: Fingerprint, given: Fingerprint) -> str | None:
    """The first thing in which two fingerprints differ, if there is one."""
    changed = [name for name, value in given["exact"].items() if stored["exact"].get(name) != value]
    # Constants show a change that no probe meets, such as a far threshold, but libraries have their own.
    kinds = [("constants", CONSTANT_TOLERANCE)] * (stored["versions"] == given["versions"])
    for kind, tolerance in [*kinds, ("values", VALUE_TOLERANCE)]:
        names = sorted(given[kind], key=lambda name: not name.startswith("generat"))
        changed += [at for at in names if not _agree(stored[kind].get(at, []), given[kind][at], tolerance)]
    return changed[0] if changed else None


def without_defaults(whole: Fingerprint, design: Design, models: Collection[Model]) -> Fingerprint:
    """The fingerprint with only the parameters and the likelihood of these models, which have defaults."""
    forms = whole["exact"]["model"]
    # The stored study may have another number of models, which is then found to be a difference.
    places = {place for place, model in enumerate(design.all_models) if model in models}
    forms = [form[:1] if place in places else form for place, form in enumerate(forms)]
    values = dict(whole["values"])
    for model in models:
        name = model_name(design, model)
        # This is where the log-likelihood stands among the leaves of the model's probe.
        place = 1 if model.unrounded.exchangeable is None else 2
        values[name] = whole["values"].get(name, [])[place : place + 1]
    return whole | {"exact": whole["exact"] | {"model": forms}, "values": values}


def operations(job: Job) -> dict[str, Counter[tuple[int, str]]]:
    """How often each probe uses each primitive at each size. It shows most changes in a rare branch."""
    counts: dict[str, Counter[tuple[int, str]]] = {}
    for n, probes in job.probes.items():
        for name, probe in probes.items():
            equations = [inner for outer in probe.jaxpr.eqns for inner in (outer, *nested_equations(outer))]
            counts.setdefault(name, Counter()).update((n, equation.primitive.name) for equation in equations)
    return counts


def check_repeatable(job: Job) -> None:
    """Trace all that the user wrote, which finds its mistakes before any work is done."""

    def numbers(probe: Recording) -> list[bytes]:
        return list(map(_as_bytes, _nested_constants({"": probe.jaxpr})))

    for n, probes in job.probes.items():
        for name, again in job.record_probes(n).items():
            if numbers(probes[name]) != numbers(again):
                raise ModelError(
                    f"The study's {name} gives different numbers each time that it is called. It is traced "
                    "once, so every replicate would get the same ones. Draw with jax.random and the `key`, "
                    "and not with NumPy."
                )
