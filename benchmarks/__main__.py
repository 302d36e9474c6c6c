"""Print one table. Name some benchmarks to run only those: `python -m benchmarks logistic weibull`.

`breadth` takes hours, and only its `samples` run by default. Its groups are `samples`, `model`, `route`,
`family` and `calls`, and one case is named as in `family:Gumbel`. `gpu` runs only by name.
"""

import os
import platform
import sys

# Several processes use the card in turn, so none may claim all its memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# A time that includes compilation must not find its programs on disk.
os.environ["MMLJAX_CACHE"] = "off"

import jax

from benchmarks import (
    automata,
    breadth,
    classes,
    cold,
    effects,
    gpu,
    hierarchy,
    networks,
    regression,
    scale,
    segments,
    sequences,
    speed,
    studies,
    terms,
    trees,
)

if __name__ == "__main__":
    cases = {
        case.__name__: case
        for part in (
            speed,
            cold,
            scale,
            classes,
            hierarchy,
            sequences,
            effects,
            automata,
            networks,
            segments,
            regression,
            studies,
            trees,
            terms,
        )
        for case in part.BENCHMARKS
    }
    names = sys.argv[1:] or [*cases, "samples"]
    cases |= breadth.BENCHMARKS | {"gpu": gpu.gpu}
    groups = {group: [name for name in cases if name.startswith(f"{group}:")] for group in breadth.GROUPS}
    groups["breadth"] = list(breadth.BENCHMARKS)
    if unknown := set(names) - {*cases, *groups}:
        sys.exit(f"There is no benchmark {sorted(unknown)}. Choose from {[*groups, *cases]}.")
    devices = ", ".join(device.device_kind for device in jax.local_devices())
    print(
        f"Devices: {devices}. {os.cpu_count()} {platform.machine()} cores. jax {jax.__version__}, float64.\n"
    )
    print("| Work | mmljax | Peer | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    for case in (cases[member] for name in names for member in groups.get(name, [name])):
        for *cells, met in scale.isolated(case):
            print("|", " | ".join([*cells, "yes" if met else "**no**"]), "|", flush=True)
