"""Other ways to the same MML87 estimates. Each returns one row of estimates for each dataset."""

import jax
import jax.numpy as jnp
import numba
import numpy as np
import optax
from scipy import optimize, special

from benchmarks.problems import PRIOR_SD

# This many datasets suit a CPU's cache.
CPU_CHUNK = 250


def scipy_logistic(ys, xs):
    """BFGS in a loop, with the gradient in closed form."""

    def length(b, y, x):
        logit = x @ b
        mean = special.expit(logit)
        weight = mean * (1 - mean)
        fisher = (x.T * weight) @ x
        leverage = weight * ((x @ np.linalg.inv(fisher)) * x).sum(1)
        value = np.logaddexp(0, logit).sum() - y @ logit + b @ b / (2 * PRIOR_SD**2)
        gradient = x.T @ (mean - y + leverage * (0.5 - mean)) + b / PRIOR_SD**2
        return value + np.linalg.slogdet(fisher)[1] / 2, gradient

    start = np.zeros(xs.shape[2])
    return np.array(
        [optimize.minimize(length, start, data, "BFGS", True).x for data in zip(ys, xs, strict=True)]
    )


def scipy_weibull(ys):
    """BFGS in a loop, on the closed-form length, in the logs of the shape and scale."""

    def length(logs, log_y):
        shape, scale = np.exp(logs)
        z = shape * (log_y - logs[1])
        return (shape + scale) / 5 - logs[1] - len(z) * logs[0] - z.sum() + np.exp(z).sum()

    return np.exp([optimize.minimize(length, [0, y.mean()], (y,), "BFGS").x for y in np.log(ys)])


@jax.jit
@jax.vmap
def _lbfgs(y, x):
    def cost(b):
        return (jax.nn.softplus(x @ b) - y * (x @ b)).sum()

    def length(b):
        return cost(b) + b @ b / (2 * PRIOR_SD**2) + jnp.linalg.slogdet(jax.hessian(cost)(b))[1] / 2

    solver = optax.lbfgs()

    def step(carry):
        b, state = carry
        value, gradient = optax.value_and_grad_from_state(length)(b, state=state)
        update, state = solver.update(gradient, state, b, value=value, grad=gradient, value_fn=length)
        return b + update, state

    def unfinished(carry):
        count, gradient = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 100) & (jnp.abs(gradient).max() > 1e-5))

    start = jnp.zeros(x.shape[1])
    return jax.lax.while_loop(unfinished, step, (start, solver.init(start)))[0]


def optax_logistic(ys, xs, chunk=CPU_CHUNK):
    """`vmap` of `optax.lbfgs` on `jax.hessian`, a chunk at a time."""
    with jax.enable_x64():
        return np.vstack([_lbfgs(ys[i : i + chunk], xs[i : i + chunk]) for i in range(0, len(ys), chunk)])


@numba.njit(fastmath=True, inline="always")
def _invert_root(matrix, root):
    """Write the inverse of the Cholesky factor of `matrix`, of which only the lower triangle is read."""
    p = len(matrix)
    for j in range(p):
        for i in range(j, p):
            total = matrix[i, j]
            for k in range(j):
                total -= matrix[i, k] * matrix[j, k]
            matrix[i, j] = np.sqrt(total) if i == j else total / matrix[j, j]
    for j in range(p):
        for i in range(j, p):
            total = 1.0 if i == j else 0.0
            for k in range(j, i):
                total -= matrix[i, k] * root[k, j]
            root[i, j] = total / matrix[i, i]


@numba.njit(parallel=True, fastmath=True)
def numba_logistic(ys, xs):
    """Fisher scoring derived by hand, on all cores. It computes no length, and checks nothing."""
    count, n, p = xs.shape
    estimates = np.zeros((count, p))
    for dataset in numba.prange(count):
        y, x, b = ys[dataset], xs[dataset], estimates[dataset]
        mean, gradient, whitened = np.empty(n), np.empty(p), np.empty(p)
        fisher, curvature, root = np.empty((p, p)), np.empty((p, p)), np.zeros((p, p))
        for _ in range(100):
            fisher[:] = 0
            for i in range(n):
                logit = 0.0
                for j in range(p):
                    logit += x[i, j] * b[j]
                mean[i] = 1 / (1 + np.exp(-logit))
                for j in range(p):
                    for k in range(j + 1):
                        fisher[j, k] += mean[i] * (1 - mean[i]) * x[i, j] * x[i, k]
            for j in range(p):
                gradient[j] = b[j] / PRIOR_SD**2
                for k in range(j + 1):
                    curvature[j, k] = fisher[j, k] + (j == k) / PRIOR_SD**2
            _invert_root(fisher, root)
            for i in range(n):
                leverage = 0.0
                for j in range(p):
                    total = 0.0
                    for k in range(j + 1):
                        total += root[j, k] * x[i, k]
                    leverage += total * total
                residual = mean[i] - y[i] + leverage * mean[i] * (1 - mean[i]) * (0.5 - mean[i])
                for j in range(p):
                    gradient[j] += residual * x[i, j]
            _invert_root(curvature, root)
            gain = 0.0
            for j in range(p):
                whitened[j] = 0
                for k in range(j + 1):
                    whitened[j] += root[j, k] * gradient[k]
                gain += whitened[j] ** 2 / 2
            for j in range(p):
                for k in range(j + 1):
                    b[k] -= root[j, k] * whitened[j]
            if gain < 1e-11:
                break
    return estimates
