"""Partition vectors into groups so that each group's sum is a target fraction of the total.

The cost is the sum over groups of |sum - fraction x total|^2 / fraction. Iterated local search minimizes it: each
round samples a batch, perturbs a few assignments, applies the best swap or move until none lowers the cost, and
accepts the result if it is an improvement.
"""

from __future__ import annotations

import numpy as np

from laa3d_devkit.utils.typing import FloatArray, IntArray

_ROUNDS_PER_ITEM, _ROUND_LIMITS = 8, (300, 1500)
_BATCH_SIZE = 128  # Each step evaluates every pair in a batch.
_PERTURBATION_SIZE = 12
_COST_TOLERANCE = 1e-14


def partition(vectors: FloatArray, fractions: FloatArray, rng: np.random.Generator) -> IntArray:
    """Return the group index of each vector, leaving no group empty.

    Args:
        vectors: (N, D) items.
        fractions: (G,) target fractions that sum to 1, with G <= N.
        rng: Random number generator of the search.
    """
    groups = sample_partition(len(vectors), fractions, rng)
    residuals = np.array([(groups == group) @ vectors for group in range(len(fractions))])
    residuals -= fractions[:, None] * vectors.sum(axis=0)
    # Sample large vectors more often, but include small ones for fine adjustments.
    norms = np.sqrt(np.einsum("nd,nd->n", vectors, vectors))
    cumulative_weights = np.cumsum(norms + norms.mean())
    for _ in range(np.clip(_ROUNDS_PER_ITEM * len(vectors), *_ROUND_LIMITS)):
        batch = np.arange(len(vectors))
        if len(vectors) > _BATCH_SIZE:
            batch = np.unique(cumulative_weights.searchsorted(rng.uniform(0, cumulative_weights[-1], _BATCH_SIZE)))
        candidate_groups = groups[batch]
        perturbed = rng.permutation(len(batch))[:_PERTURBATION_SIZE]
        candidate_groups[perturbed] = candidate_groups[np.roll(perturbed, 1)]
        moved = np.eye(len(fractions))[candidate_groups] - np.eye(len(fractions))[groups[batch]]
        candidate_residuals = residuals + moved.T @ vectors[batch]
        _run_local_search(vectors[batch], candidate_groups, candidate_residuals, fractions, np.bincount(groups))
        if _compute_cost(candidate_residuals, fractions) < _compute_cost(residuals, fractions) - _COST_TOLERANCE:
            groups[batch], residuals = candidate_groups, candidate_residuals
    return groups


def sample_partition(count: int, fractions: FloatArray, rng: np.random.Generator) -> IntArray:
    """Assign `count` items to non-empty groups in proportion to `fractions`, in an order drawn from `rng`."""
    remaining_count = count - len(fractions)
    assignments = np.cumsum(fractions)[:-1].searchsorted((np.arange(remaining_count) + 0.5) / max(remaining_count, 1))
    return rng.permutation(np.concatenate([np.arange(len(fractions)), assignments]))


def _compute_cost(residuals: FloatArray, fractions: FloatArray) -> float:
    return float(np.sum(residuals**2 / fractions[:, None]))


def _run_local_search(
    vectors: FloatArray, groups: IntArray, residuals: FloatArray, fractions: FloatArray, sizes: IntArray
) -> None:
    """Apply the best swap until none lowers the cost, updating `groups`, `residuals` and `sizes` in place."""
    count = len(vectors)
    # A move is a swap with a zero vector, of which each group has one that stays in it.
    vectors = np.concatenate([vectors, np.zeros((len(fractions), vectors.shape[1]))])
    products = vectors @ vectors.T
    squared_distances = products.diagonal()[:, None] + products.diagonal() - 2 * products
    while True:
        group_indices = np.concatenate([groups, np.arange(len(fractions))])
        gradients = vectors @ (2 * residuals / fractions[:, None]).T
        # half[i, j]: the cost change of j's group when item i replaces item j.
        half = (
            gradients[:, group_indices]
            - gradients[np.arange(len(group_indices)), group_indices]
            + squared_distances / fractions[group_indices]
        )
        change = (half + half.T)[:count]
        change[groups[:, None] == group_indices] = 0
        change[sizes[groups] == 1, count:] = 0
        i, j = divmod(int(change.argmin()), len(group_indices))
        if change[i, j] > -_COST_TOLERANCE:
            return
        residuals[group_indices[i]] += vectors[j] - vectors[i]
        residuals[group_indices[j]] += vectors[i] - vectors[j]
        groups[i] = group_indices[j]
        if j < count:
            groups[j] = group_indices[i]
        else:
            sizes[group_indices[i]] -= 1
            sizes[group_indices[j]] += 1
