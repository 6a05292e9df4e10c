"""Robust nonlinear least squares, for a few parameters with priors."""

from collections.abc import Callable

import numpy as np


def solve_linear(
    errors: np.ndarray,
    slopes: np.ndarray,
    weights: np.ndarray,
    pull: np.ndarray,
    offset: np.ndarray,
    scale: float,
    relative: bool = False,
) -> np.ndarray:
    """The change that minimises absolute errors, smoothed below `scale`, plus (pull x (offset + change))^2 / 2.

    The errors are logarithms. With `relative` they count as they are scored, as parts of what was measured.
    """
    change = np.zeros(slopes.shape[1])
    for _ in range(30):
        left = errors + slopes @ change
        robust = weights * np.exp(left * relative) / np.hypot(left, scale)
        normal = slopes.T @ (slopes * robust[:, None]) + np.diag(pull**2)
        change = -np.linalg.solve(normal, slopes.T @ (robust * errors) + pull**2 * offset)
    return change


def fit(errors_at: Callable[[np.ndarray], np.ndarray], start: np.ndarray, pull: float, rounds: int = 12) -> np.ndarray:
    """Gauss-Newton steps from `start`, which is also the prior."""
    values = start.copy()
    for _ in range(rounds):
        errors = errors_at(values)
        slopes = np.column_stack([(errors_at(values + step) - errors) / 0.01 for step in 0.01 * np.eye(len(values))])
        weights = np.full(len(errors), 1 / len(errors))
        values += np.clip(
            solve_linear(errors, slopes, weights, np.full(len(values), pull), values - start, 0.03), -0.5, 0.5
        )
    return values
