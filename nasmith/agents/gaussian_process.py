"""A Gaussian process with a linear and a Matérn kernel, and a weight for each group of features.

scikit-learn's has no priors on its hyperparameters, and with twenty results the priors dominate the fit.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.optimize import minimize

from nasmith.agents.features import FAMILIES, Array, FeatureExtractor

FAMILY_WEIGHTS = {"choice": 1.0, "choice_sum": 1.0, "shape": 0.5, "path": 0.5, "cost": 0.3}
"""The relative prior weight of each family in the distance between two architectures."""
AMPLITUDES = (0.5, 0.8, 0.03)
"""Prior medians of the variances of the linear kernel, the Matérn kernel and the noise."""
WARM_START_CORRELATION = 0.7
"""The correlation between warm start rewards and those of the current search."""


class TrainingData(NamedTuple):
    x: Array
    y: Array
    is_warm_start: Array


class Kernel:
    """`theta` holds the log factors of the group weights, the family weights and the amplitudes.

    Its prior is the standard normal distribution.
    """

    def __init__(self, features: FeatureExtractor, theta: Array | None = None) -> None:
        self._features, families = features, features.group_families
        self.theta = np.zeros(len(families) + len(FAMILIES) + len(AMPLITUDES)) if theta is None else theta
        group_factors, other_factors = np.split(np.exp(self.theta), [len(families)])
        family_factors, amplitudes = np.split(other_factors, [len(FAMILIES)])
        prior = np.array([FAMILY_WEIGHTS[name] * (i in families) for i, name in enumerate(FAMILIES)])
        family_weights = family_factors * prior / max(prior.sum(), 1e-9)
        self.scale = np.sqrt(group_factors * family_weights[families])[features.column_groups]
        self.linear, self.matern, self.noise = amplitudes * AMPLITUDES

    def compute_terms(self, a: Array, b: Array) -> tuple[Array, Array, Array]:
        """Return the linear term, the Matérn 5/2 term, and its derivative by the squared distance.

        The rows of `a` and `b` are points that are already multiplied by `scale`.
        """
        dots = a @ b.T
        r = np.sqrt(5 * np.maximum((a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * dots, 0))
        decay = self.matern * np.exp(-r)
        return self.linear * dots, decay * (1 + r + r * r / 3), decay * (1 + r) * (-5 / 6)

    def compute_loss(self, data: TrainingData) -> tuple[float, Array]:
        """Return the negative log posterior of `theta` given `data`, and its gradient."""
        z, eye, families = data.x * self.scale, np.eye(len(data.y)), self._features.group_families
        linear, matern, slope = self.compute_terms(z, z)
        correlation, offset = _compute_task_terms(data.is_warm_start, data.is_warm_start)
        covariance = (linear + matern) * correlation + offset + self.noise * eye
        factor = cholesky(covariance, lower=True, check_finite=False)
        inverse = cho_solve((factor, True), eye, check_finite=False)
        alpha = inverse @ data.y
        # Each `d_` variable is the derivative of the loss by the quantity that it names.
        d_kernel = (inverse - np.outer(alpha, alpha)) / 2 * correlation
        d_distance = d_kernel * slope
        d_column = (z * ((self.linear * d_kernel - 2 * d_distance) @ z)).sum(axis=0)
        d_column += 2 * d_distance.sum(axis=0) @ (z * z)
        d_group = np.bincount(self._features.column_groups, d_column, len(families))
        d_family = np.bincount(families, d_group, len(FAMILIES))
        d_amplitude = (d_kernel * linear).sum(), (d_kernel * matern).sum(), np.trace(d_kernel) * self.noise
        loss = (data.y @ alpha + self.theta @ self.theta) / 2 + np.log(factor.diagonal()).sum()
        return float(loss), np.concatenate([d_group, d_family, d_amplitude]) + self.theta

    def fit(self, data: TrainingData) -> "Kernel":
        """Return a new kernel with the maximum a posteriori `theta` for `data`."""
        solution = minimize(  # type: ignore[call-overload]
            lambda theta: Kernel(self._features, theta).compute_loss(data),
            self.theta,
            jac=True,
            method="L-BFGS-B",
            bounds=[(-5, 5)] * len(self.theta),
            options={"maxfun": 12, "ftol": 1e-3},
        )
        return Kernel(self._features, solution.x)


def _compute_task_terms(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the correlation and the shared offset's variance for each pair of the warm start flags."""
    is_same_task = a[:, None] == b
    return np.where(is_same_task, 1.0, WARM_START_CORRELATION), is_same_task.astype(float)


class Posterior:
    def __init__(self, kernel: Kernel, data: TrainingData, pending: Array) -> None:
        """The `pending` points count as observed at their predicted mean, which only reduces the variance."""
        self._kernel, count = kernel, len(data.y)
        self._z = np.vstack([data.x, pending]) * kernel.scale
        self._is_warm_start = np.concatenate([data.is_warm_start, np.zeros(len(pending))])
        noise = kernel.noise * np.eye(len(self._z))
        covariance = self._compute_covariance(self._z, self._is_warm_start) + noise
        self._factor = cholesky(covariance, lower=True, check_finite=False)
        self._weights = solve_triangular(self._factor[:count, :count], data.y, lower=True, check_finite=False)

    def _compute_covariance(self, z: Array, is_warm_start: Array) -> Array:
        linear, matern, _ = self._kernel.compute_terms(self._z, z)
        correlation, offset = _compute_task_terms(self._is_warm_start, is_warm_start)
        return (linear + matern) * correlation + offset

    def predict(self, x: Array) -> tuple[Array, Array]:
        """Return the mean and standard deviation of the noise-free value at each row of `x`."""
        kernel, z = self._kernel, x * self._kernel.scale
        covariance = self._compute_covariance(z, np.zeros(1))
        cross = solve_triangular(self._factor, covariance, lower=True, check_finite=False)
        variance = kernel.linear * (z * z).sum(axis=1) + kernel.matern + 1 - (cross * cross).sum(axis=0)
        return self._weights @ cross[: len(self._weights)], np.sqrt(np.maximum(variance, 1e-12))
