"""Greedy and optimal one-to-one assignment of candidate pairs, vectorized over many small problems."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.typing import FloatArray, IntArray

_DIRECT_SOLVE_SIZE = 64  # up to this many candidates, solving directly is faster than decomposing
_MAX_DENSE_CELLS = 4_000_000  # exceeded only by the identity matching of a very long sequence


def assign_optimal(rows: IntArray, columns: IntArray, weights: FloatArray) -> IntArray:
    """Select the one-to-one subset of candidate pairs with the maximum total weight.

    A candidate whose weight exceeds the sum of the best alternatives of its row and column is part of every optimal
    solution. This rule decides most candidates; SciPy solves the rest.

    Args:
        rows: (P,) row index of each pair. Pairs must be distinct.
        columns: (P,) column index of each pair.
        weights: (P,) positive weights.

    Returns:
        Indices of the accepted pairs.
    """
    accepted, pending = [np.arange(0)], np.arange(len(weights))
    if len(weights) <= _DIRECT_SOLVE_SIZE:
        return _solve_small(rows.tolist(), columns.tolist(), weights)
    endpoints = [indices - indices.min() for indices in (rows, columns)]
    while len(pending) > _DIRECT_SOLVE_SIZE:
        is_accepted = weights > _get_best_alternative_weights(endpoints[0], weights) + _get_best_alternative_weights(
            endpoints[1], weights
        )
        is_free = np.ones(len(pending), bool)
        for indices in endpoints:
            is_taken = np.zeros(indices.max() + 1, bool)
            is_taken[indices[is_accepted]] = True
            is_free &= ~is_taken[indices]
        accepted.append(pending[is_accepted])
        is_stalled = np.count_nonzero(is_free) > 0.6 * len(pending)
        pending, weights, endpoints = pending[is_free], weights[is_free], [indices[is_free] for indices in endpoints]
        if is_stalled and len(pending) > _DIRECT_SOLVE_SIZE:
            return np.concatenate([*accepted, pending[_solve_components(endpoints[0], endpoints[1], weights)]])
    return np.concatenate([*accepted, pending[assign_optimal(endpoints[0], endpoints[1], weights)]])


def _get_best_alternative_weights(indices: IntArray, weights: FloatArray) -> FloatArray:
    """Return, for each candidate, the highest weight of the other candidates with the same index, or 0."""
    best, second = np.zeros((2, indices.max() + 1))
    np.maximum.at(best, indices, weights)
    is_best = weights == best[indices]
    np.maximum.at(second, indices, np.where(is_best, 0, weights))
    is_unique_best = is_best & (np.bincount(indices, is_best)[indices] == 1)
    return np.where(is_unique_best, second[indices], best[indices])


def _solve_small(rows: list[int], columns: list[int], weights: FloatArray) -> IntArray:
    local_by_row: dict[int, int] = {}
    local_by_column: dict[int, int] = {}
    local_rows = [local_by_row.setdefault(row, len(local_by_row)) for row in rows]
    local_columns = [local_by_column.setdefault(column, len(local_by_column)) for column in columns]
    if len(local_by_row) == len(local_by_column) == len(weights):
        return np.arange(len(weights))
    return _solve_problem(
        np.array(local_rows), np.array(local_columns), weights, (len(local_by_row), len(local_by_column))
    )


def _solve_components(rows: IntArray, columns: IntArray, weights: FloatArray) -> IntArray:
    """Solve the connected components of the candidate graph separately, batching small ones."""
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    endpoints = [np.cumsum(np.bincount(indices) > 0)[indices] - 1 for indices in (rows, columns)]
    node_count = endpoints[0].max() + endpoints[1].max() + 2
    graph = coo_matrix(
        (np.ones(len(rows), bool), (endpoints[0], endpoints[0].max() + 1 + endpoints[1])), (node_count, node_count)
    )
    component = connected_components(graph, directed=False)[1]
    sizes = np.bincount(component[endpoints[0]])
    problem = (np.cumsum(mark_run_starts((np.cumsum(sizes) - sizes) // _DIRECT_SOLVE_SIZE)) - 1)[component]

    local_endpoints, shapes = [], []
    for indices, node_problems in zip(endpoints, np.split(problem, [endpoints[0].max() + 1]), strict=True):
        counts, local_indices = np.bincount(node_problems), np.empty(len(node_problems), np.int64)
        local_indices[np.argsort(node_problems, kind="stable")] = np.arange(len(node_problems)) - np.repeat(
            np.cumsum(counts) - counts, counts
        )
        local_endpoints.append(local_indices[indices])
        shapes.append(counts.tolist())
    order = np.argsort(problem[endpoints[0]], kind="stable")
    rows, columns, weights = local_endpoints[0][order], local_endpoints[1][order], weights[order]
    ranges = pairwise([0, *np.cumsum(np.bincount(problem[endpoints[0]])).tolist()])
    solved = [
        start + _solve_problem(rows[start:stop], columns[start:stop], weights[start:stop], (height, width))
        for (start, stop), height, width in zip(ranges, *shapes, strict=True)
    ]
    return order[np.concatenate(solved)]


def _solve_problem(rows: IntArray, columns: IntArray, weights: FloatArray, shape: tuple[int, int]) -> IntArray:
    from scipy.optimize import linear_sum_assignment

    if shape[0] * shape[1] > _MAX_DENSE_CELLS:
        return _solve_sparse(rows, columns, weights)
    cost, column_by_row = np.zeros(shape), np.full(shape[0], -1)
    cost[rows, columns] = -weights
    chosen_rows, chosen_columns = linear_sum_assignment(cost)
    column_by_row[chosen_rows] = chosen_columns
    return (column_by_row[rows] == columns).nonzero()[0]


def _solve_sparse(rows: IntArray, columns: IntArray, weights: FloatArray) -> IntArray:
    from scipy.sparse import csr_matrix
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    # The solver matches every row, so each gets a dummy column that represents no match.
    all_rows = np.arange(rows.max() + 1)
    endpoints = (
        np.append(rows, all_rows).astype(np.int32),
        np.append(columns, columns.max() + 1 + all_rows).astype(np.int32),
    )
    cost = weights.max() + 1 - np.append(weights, np.zeros(len(all_rows)))
    return np.flatnonzero(min_weight_full_bipartite_matching(csr_matrix((cost, endpoints)))[1][rows] == columns)


UNMATCHED = -1


def assign_greedy(rows: IntArray, columns: IntArray) -> IntArray:
    """Match candidate pairs greedily in the given order, using each row and each column at most once.

    A pair that is the first for both its row and its column is always accepted, so each round decides many pairs.

    Args:
        rows: (P,) row index of each pair, such as a ground-truth index. Pairs are sorted by descending priority.
        columns: (P,) column index of each pair, such as a result index.

    Returns:
        Indices of the accepted pairs.
    """
    accepted, pending = [np.arange(0)], np.arange(len(rows))
    if not len(rows):
        return pending
    endpoints = [indices - indices.min() for indices in (rows, columns)]
    buffers = [np.empty(indices.max() + 1, np.int64) for indices in endpoints]
    while len(pending):
        is_accepted, is_free = np.ones(len(pending), bool), np.ones(len(pending), bool)
        for indices, first_pair in zip(endpoints, buffers, strict=True):
            first_pair[indices[::-1]] = pending[::-1]  # the last write wins
            is_accepted &= first_pair[indices] == pending
        accepted_indices = np.flatnonzero(is_accepted)  # indexing with an irregular mask is slower
        for indices, first_pair in zip(endpoints, buffers, strict=True):
            first_pair[indices[accepted_indices]] = UNMATCHED
            is_free &= first_pair[indices] != UNMATCHED
        accepted.append(pending[accepted_indices])
        free_indices = np.flatnonzero(is_free)
        pending, endpoints = pending[free_indices], [indices[free_indices] for indices in endpoints]
    return np.concatenate(accepted)
