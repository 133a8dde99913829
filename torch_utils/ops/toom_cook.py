"""The matrices of minimal filtering with three taps (Lavin and Gray, CVPR 2016).

Samples d correlated with taps w are A [(G w) ⊙ (B d)]. This is Toom-Cook's polynomial product
(evaluate, multiply, interpolate), transposed.
"""

import numpy as np

# Where the polynomials are evaluated, besides infinity, by the number of outputs. These round little.
POINTS = {4: (0, 1, -1, 0.5, -2), 8: (0, 1, -1, 0.4, -0.4, 2.5, -2.5, 0.75, -4 / 3)}


def minimal_filtering(outputs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A [n, n + 2], B [n + 2, n + 2] and G [n + 2, 3], for n outputs."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[outputs], terms, increasing=True), np.eye(terms)[-1]])

    return evaluation(outputs).T, np.linalg.inv(evaluation(outputs + 2)).T, evaluation(3)
