"""The matchings of CLEAR, Identity and HOTA, as TrackEval defines them, for all sequences and classes at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from laa3d_devkit.eval.inputs.filtering import TOLERANCE
from laa3d_devkit.eval.inputs.integer_keys import factorize, find_first_occurrences
from laa3d_devkit.utils.arrays import mark_run_starts
from laa3d_devkit.utils.assignment import UNMATCHED, assign_optimal
from laa3d_devkit.utils.parallel import map_in_threads
from laa3d_devkit.utils.typing import AnyArray, BoolArray, FloatArray, IntArray

HOTA_ALPHAS = np.arange(1, 20) / 20
"""The similarity thresholds over which HOTA is averaged."""
MIN_SIMILARITY = 0.5 - TOLERANCE


class AssociationPairs(NamedTuple):
    """The pairs of ground truth and result with the same frame and class and a positive similarity, for some frames.

    A dense swarm has about a hundred pairs per box, so they use compact types and are processed in blocks.
    """

    gt_indices: IntArray
    result_indices: IntArray
    similarity: FloatArray

    @classmethod
    def concatenate(cls, blocks: Sequence[AssociationPairs]) -> AssociationPairs:
        """Concatenate `blocks`."""
        return cls(*map(np.concatenate, zip(*blocks, strict=True)))

    def take(self, rows: AnyArray) -> AssociationPairs:
        """Select the pairs at `rows`."""
        return AssociationPairs(self.gt_indices[rows], self.result_indices[rows], self.similarity[rows])

    def apply_gate(self) -> AssociationPairs:
        """Select the pairs whose similarity suffices for CLEAR and Identity."""
        return self.take(np.flatnonzero(self.similarity >= MIN_SIMILARITY))

    def match_optimal(self, weights: FloatArray) -> AssociationPairs:
        """Select the one-to-one matching with the maximum sum of `weights`."""
        return self.take(assign_optimal(self.gt_indices, self.result_indices, weights))


@dataclass(frozen=True, eq=False)
class Identities:
    """The instance of each ground-truth box and the track of each result. An id pair encodes both as one integer."""

    instances: IntArray
    tracks: IntArray

    def encode_id_pairs(self, pairs: AssociationPairs) -> IntArray:
        """Return the id pair of each of `pairs`."""
        return self.instances[pairs.gt_indices] * (len(self.tracks) + 1) + self.tracks[pairs.result_indices]

    def decode_id_pairs(self, id_pairs: IntArray) -> tuple[IntArray, IntArray]:
        """Return the instance and the track of each of `id_pairs`."""
        return np.divmod(id_pairs, len(self.tracks) + 1)

    def sum_by_id_pair(
        self, blocks: Sequence[AssociationPairs], get_weights: Callable[[AssociationPairs], FloatArray | None]
    ) -> tuple[IntArray, FloatArray, list[IntArray]]:
        """Sum the weights of the pairs in `blocks` by id pair. If `get_weights` returns None, count the pairs.

        Returns:
            The distinct id pairs in ascending order, their sums, and for each block the index of each pair's id pair.
        """

        def sum_block(pairs: AssociationPairs) -> tuple[IntArray, AnyArray, IntArray]:
            id_pairs = self.encode_id_pairs(pairs)
            codes = factorize(id_pairs)
            return (
                id_pairs[find_first_occurrences(codes)],
                np.bincount(codes, get_weights(pairs)),
                codes.astype(np.int32),
            )

        id_pairs, sums, block_indices = zip(*map_in_threads(sum_block, blocks), strict=True)
        distinct, inverse_indices = np.unique(np.concatenate(id_pairs), return_inverse=True)
        for codes, global_indices in zip(
            block_indices,
            np.split(inverse_indices, np.cumsum([len(block_id_pairs) for block_id_pairs in id_pairs])),
            strict=False,
        ):
            codes[:] = global_indices[codes]
        return distinct, np.bincount(inverse_indices, np.concatenate(sums)).astype(float), list(block_indices)


def match_clear(pairs: AssociationPairs, tracks: IntArray, steps: IntArray, previous_gt: IntArray) -> IntArray:
    """Match as in CLEAR MOT: the previous step's matches persist, and the rest are matched by similarity.

    Args:
        pairs: The gated pairs.
        tracks: The track of each result.
        steps: For each ground-truth box, the number of frames so far in its sequence that have both ground truth and
            results of its class.
        previous_gt: For each ground-truth box, the box of its instance one step earlier, or -1.

    Returns:
        The matched result index of each ground-truth box, or -1.
    """
    matched, track_by_result = np.full(len(steps) + 1, UNMATCHED), np.append(tracks, -1)
    is_uncontested = (np.bincount(pairs.gt_indices) == 1)[pairs.gt_indices] & (np.bincount(pairs.result_indices) == 1)[
        pairs.result_indices
    ]
    matched[pairs.gt_indices[is_uncontested]] = pairs.result_indices[is_uncontested]

    # Only contested pairs depend on earlier steps. All sequences advance one step at a time, in parallel.
    contested = np.flatnonzero(~is_uncontested)
    contested_steps = steps.astype(np.min_scalar_type(steps.max(initial=0)))[pairs.gt_indices[contested]]
    contested = contested[np.argsort(contested_steps, kind="stable")]
    is_taken = np.zeros(len(tracks), bool)
    for start, stop in pairwise([*np.flatnonzero(mark_run_starts(np.sort(contested_steps))).tolist(), len(contested)]):
        gt_indices, result_indices, similarity = pairs.take(contested[start:stop])
        continues_track = track_by_result[matched[previous_gt[gt_indices]]] == tracks[result_indices]
        matched[gt_indices[continues_track]], is_taken[result_indices[continues_track]] = (
            result_indices[continues_track],
            True,
        )
        if len(remaining := np.flatnonzero((matched[gt_indices] < 0) & ~is_taken[result_indices])):
            # Renumber, since the indices of one step are far apart and the solver's memory grows with their range.
            rows, columns = (
                np.unique(indices[remaining]).searchsorted(indices[remaining])
                for indices in (gt_indices, result_indices)
            )
            chosen = remaining[assign_optimal(rows, columns, similarity[remaining])]
            matched[gt_indices[chosen]] = result_indices[chosen]
    return matched[:-1]


def match_identities(gated_blocks: Sequence[AssociationPairs], ids: Identities) -> tuple[IntArray, FloatArray]:
    """Match the instances and tracks of `ids` on `gated_blocks`. Return the matched instances and their IDTP."""
    id_pairs, overlap_counts, _ = ids.sum_by_id_pair(gated_blocks, lambda _: None)
    instances, tracks = ids.decode_id_pairs(id_pairs)
    chosen = assign_optimal(instances, tracks, overlap_counts)
    return instances[chosen], overlap_counts[chosen]


def match_hota(
    blocks: Sequence[AssociationPairs], ids: Identities, gt_mask: BoolArray, result_mask: BoolArray
) -> tuple[IntArray, FloatArray, FloatArray]:
    """Match the pairs in `blocks` as in HOTA, for the boxes of `ids` in `gt_mask` and `result_mask`.

    Returns:
        For each matched id pair: its instance, and per alpha its match count and its sum of association scores.
    """

    def normalize_similarity(pairs: AssociationPairs) -> FloatArray:
        endpoints = [indices - indices.min(initial=2**31 - 1) for indices in (pairs.gt_indices, pairs.result_indices)]
        return pairs.similarity / (
            sum(np.bincount(indices, pairs.similarity)[indices] for indices in endpoints) - pairs.similarity
        )

    id_pairs, potential, block_indices = ids.sum_by_id_pair(blocks, normalize_similarity)
    instances, tracks = ids.decode_id_pairs(id_pairs)
    box_counts = np.bincount(ids.instances[gt_mask])[instances] + np.bincount(ids.tracks[result_mask])[tracks]
    alignment = potential / (box_counts - potential)

    def match_block(block: tuple[AssociationPairs, IntArray]) -> tuple[IntArray, FloatArray]:
        pairs, id_pair_indices = block
        chosen = assign_optimal(
            pairs.gt_indices, pairs.result_indices, alignment.take(id_pair_indices) * pairs.similarity
        )
        return id_pair_indices[chosen], pairs.similarity[chosen]

    id_pair_indices, similarity = map(
        np.concatenate, zip(*map_in_threads(match_block, zip(blocks, block_indices, strict=True)), strict=True)
    )
    has_match, level_count = np.bincount(id_pair_indices, minlength=len(id_pairs)) > 0, len(HOTA_ALPHAS) + 1
    cells = (np.cumsum(has_match) - 1)[id_pair_indices] * level_count + HOTA_ALPHAS.searchsorted(similarity + TOLERANCE)
    by_level = np.bincount(cells, minlength=np.count_nonzero(has_match) * level_count).reshape(-1, level_count)
    matches = np.cumsum(by_level[:, :0:-1], axis=1)[:, ::-1].astype(float)
    return instances[has_match], matches, matches**2 / (box_counts[has_match, None] - matches)
