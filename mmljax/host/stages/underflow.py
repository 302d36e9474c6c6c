"""Refusing a region that floating point, and not the data, has bounded."""

import numpy as np

from mmljax.core.solver.objective import Problem
from mmljax.core.solver.underflow import may_underflow, meets_underflow
from mmljax.core.status import Status
from mmljax.host.execution.engine import Engine
from mmljax.host.records import Estimates


def check_underflow(engine: Engine, problem: Problem, rows: np.ndarray, estimates: Estimates) -> None:
    """`estimates` are those of `rows`. A descent stalls at such a wall, so only a region can be fooled."""
    suspects = np.flatnonzero(estimates.region & (estimates.status == Status.OK))
    if len(suspects) and engine.known(problem, may_underflow):
        walled = engine.run(meets_underflow, (problem,), rows[suspects], estimates.values[suspects])
        estimates.status[suspects[walled]] = Status.UNDERFLOW
