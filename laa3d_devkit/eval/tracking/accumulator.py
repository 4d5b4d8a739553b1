"""Count CLEAR, Identity and HOTA matches per sequence and class, and compute the metrics from their sums."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from laa3d_devkit.errors import LAA3DError, MissingFieldError
from laa3d_devkit.eval.inputs.evaluation_inputs import EvaluationInputs
from laa3d_devkit.eval.inputs.integer_keys import factorize, find_duplicate_pair
from laa3d_devkit.eval.inputs.result_checks import compute_track_indices
from laa3d_devkit.eval.matching.match_table import MatchRows
from laa3d_devkit.eval.matching.matcher import FrameBlock, map_frame_blocks
from laa3d_devkit.eval.metrics.accumulator import ClassAccumulator, Groups, MetricArrays, divide_or_nan
from laa3d_devkit.eval.tracking import association
from laa3d_devkit.eval.tracking.association import AssociationPairs, Identities
from laa3d_devkit.geometry.vectors import norm
from laa3d_devkit.tables.arrow import take_rows
from laa3d_devkit.tables.storage import tokens
from laa3d_devkit.utils.arrays import find_first_true, mark_run_starts
from laa3d_devkit.utils.assignment import UNMATCHED
from laa3d_devkit.utils.parallel import map_in_threads
from laa3d_devkit.utils.typing import BoolArray, IntArray

_PAIRS_PER_BLOCK = 262_144


@dataclass(frozen=True, eq=False)
class TrackingMatches:
    """The CLEAR, Identity and HOTA matches of a subset of the boxes."""

    counts: MetricArrays
    """(sequences, classes, ...)."""
    result_mask: BoolArray
    """Mask of the results that were included."""
    matched: IntArray
    """The CLEAR result index of each ground-truth box, or -1."""
    switched_from: IntArray
    """For each ground-truth box with an identity switch, the result of its instance's previous match; otherwise -1."""


class TrackingAccumulator(ClassAccumulator):
    """Identities and similarities. Unlike in other tasks, a group that splits a sequence is matched again."""

    def __init__(self, inputs: EvaluationInputs) -> None:
        super().__init__(inputs)
        # Renumber tracks in sorted box order, so that no metric depends on the row order of the file.
        self._ids = Identities(
            _get_instance_rows(inputs), factorize(compute_track_indices(inputs.raw_results)[inputs.results.rows])
        )
        max_distance_m = 2 * inputs.get_class_limits("track_gate_m")[inputs.ground_truth.classes]

        def find_similar_pairs(block: FrameBlock) -> AssociationPairs:
            pairs = block.find_pairs_within(max_distance_m[block.gt_indices])
            similarity = 1 - pairs.distance_m / max_distance_m[pairs.gt_indices]
            indices = np.flatnonzero(similarity > 0)
            return AssociationPairs(
                pairs.gt_indices[indices].astype(np.int32),
                pairs.result_indices[indices].astype(np.int32),
                similarity[indices],
            )

        self._pair_blocks = map_frame_blocks(
            inputs.ground_truth, inputs.results, find_similar_pairs, pairs_per_block=_PAIRS_PER_BLOCK
        )
        sequence_indices = np.zeros(self.store.row_counts["sequence"], np.int64)
        sequence_indices[self.sequences] = np.arange(len(self.sequences))
        frame_sequences = sequence_indices[self.store.get_column("frame", "sequence")]
        self._gt_sequences = frame_sequences[inputs.ground_truth.frames]
        self._result_sequences = frame_sequences[inputs.results.frames]
        self.matches = self._match_subset(self.is_gt_counted, inputs.is_result_counted)

    @cached_property
    def _per_frame_matches(self) -> AssociationPairs:
        """The optimal matches of each frame alone, which determine the results to exclude with ignored ground truth."""
        gated_blocks = map_in_threads(AssociationPairs.apply_gate, self._pair_blocks)
        return AssociationPairs.concatenate(
            map_in_threads(lambda pairs: pairs.match_optimal(pairs.similarity), gated_blocks)
        )

    def _match_subset(self, gt_mask: BoolArray, result_mask: BoolArray | None) -> TrackingMatches:
        blocks, ids, counts_false_positives = self._pair_blocks, self._ids, result_mask is not None
        result_mask = np.zeros(len(ids.tracks), bool) if result_mask is None else result_mask
        if not (gt_mask.all() and result_mask.all()):
            result_mask = result_mask.copy()
            result_mask[self._per_frame_matches.result_indices] = gt_mask[self._per_frame_matches.gt_indices]
            blocks = [pairs.take(gt_mask[pairs.gt_indices] & result_mask[pairs.result_indices]) for pairs in blocks]
        sequence_count, classes = len(self.sequences), self.inputs.ground_truth.classes
        gt_by_instance = np.zeros(self.store.row_counts["instance"], np.int64)
        gt_by_instance[ids.instances] = np.arange(len(gt_mask))

        def sum_by_gt(gt_indices: IntArray, **values: Any) -> MetricArrays:
            return self.sum_by_group(sequence_count, self._gt_sequences[gt_indices], classes[gt_indices], **values)

        counts = self.sum_by_group(
            sequence_count, np.where(result_mask, self._result_sequences, -1), self.inputs.results.classes, results=None
        )
        counts["results"] *= 1 if counts_false_positives else np.nan
        instances, *by_alpha = association.match_hota(blocks, ids, gt_mask, result_mask)
        for name, values in zip(("hota_matches", "association"), by_alpha, strict=True):
            counts[name] = np.stack(
                [sum_by_gt(gt_by_instance[instances], sum=column)["sum"] for column in values.T], axis=-1
            )
        blocks = map_in_threads(AssociationPairs.apply_gate, blocks)
        instances, idtp = association.match_identities(blocks, ids)
        counts |= sum_by_gt(gt_by_instance[instances], idtp=idtp)

        present = np.flatnonzero(gt_mask)
        present = present[np.argsort(ids.instances[present], kind="stable")]
        pairs, blocks = AssociationPairs.concatenate(blocks), []
        matched = association.match_clear(pairs, ids.tracks, *self._compute_clear_steps(gt_mask, result_mask, present))
        matched_positions = np.flatnonzero(matched[present] >= 0)
        matched_gt = present[matched_positions]
        was_matched_before = ~mark_run_starts(ids.instances[matched_gt])
        switched = np.flatnonzero(was_matched_before & mark_run_starts(ids.tracks[matched[matched_gt]]))
        switched_from = np.full(len(gt_mask), UNMATCHED)
        switched_from[matched_gt[switched]] = matched[matched_gt[switched - 1]]
        distance_m = norm(
            self.inputs.ground_truth.center.take(matched_gt, axis=0)
            - self.inputs.results.center.take(matched[matched_gt], axis=0)
        )
        counts |= sum_by_gt(present, truths=None) | sum_by_gt(matched_gt, hits=None, distance_m=distance_m)
        counts |= sum_by_gt(matched_gt[switched], idsw=None) | sum_by_gt(
            matched_gt[was_matched_before & (np.diff(matched_positions, prepend=0) > 1)], frag=None
        )
        return TrackingMatches(counts, result_mask, matched, switched_from)

    def _compute_clear_steps(
        self, gt_mask: BoolArray, result_mask: BoolArray, by_instance: IntArray
    ) -> tuple[IntArray, IntArray]:
        """Return `steps` and `previous_gt` for `match_clear`. A frame needs ground truth and results to be a step."""
        has_both = np.ones((self.store.row_counts["frame"], len(self.row_labels)), bool)
        for box_set, mask in ((self.inputs.ground_truth, gt_mask), (self.inputs.results, result_mask)):
            occupied = np.zeros_like(has_both)
            occupied[box_set.frames[mask], box_set.classes[mask]] = True
            has_both &= occupied
        cumulative_steps = np.zeros((len(has_both) + 1, len(self.row_labels)), np.int32)
        np.cumsum(has_both, axis=0, out=cumulative_steps[1:])
        frames, classes = self.inputs.ground_truth.frames, self.inputs.ground_truth.classes
        starts = self.store.get_child_offsets("frame", "sequence")[self.store.get_column("frame", "sequence")[frames]]
        steps = cumulative_steps[frames + 1, classes] - cumulative_steps[starts, classes]
        previous_gt = np.full(len(frames), -1)
        chain = by_instance[has_both[frames[by_instance], classes[by_instance]]]
        follows = np.flatnonzero(~mark_run_starts(self._ids.instances[chain]) & (np.diff(steps[chain], prepend=0) == 1))
        previous_gt[chain[follows]] = chain[follows - 1]
        return steps, previous_gt

    def count_matches(self, groups: Groups) -> MetricArrays:
        if groups.sequences is None:
            subset_counts = [
                self._match_subset(
                    groups.ground_truth == group, None if groups.results is None else groups.results == group
                ).counts
                for group in range(groups.count)
            ]
            return {
                name: np.array([subset[name].sum(axis=0) for subset in subset_counts]) for name in self.matches.counts
            }
        group_counts = {
            name: np.zeros((groups.count, *counts.shape[1:])) for name, counts in self.matches.counts.items()
        }
        for name, counts in self.matches.counts.items():
            np.add.at(group_counts[name], groups.sequences[self.sequences], counts)
        return group_counts

    def compute_metrics(self, counts: MetricArrays) -> MetricArrays:
        gt_count, result_count, tp_count, idtp = (counts[name] for name in ("truths", "results", "hits", "idtp"))
        deta = divide_or_nan(counts["hota_matches"], (gt_count + result_count)[..., None] - counts["hota_matches"])
        assa = counts["association"] / np.maximum(counts["hota_matches"], 1)
        metric_values = {
            "truths": gt_count,
            "hota_by_alpha": 100 * np.sqrt(deta * assa),
            "hota": 100 * np.sqrt(deta * assa).mean(axis=-1),
            "deta": 100 * deta.mean(axis=-1),
            "assa": 100 * assa.mean(axis=-1),
            "mota": 100 * divide_or_nan(2 * tp_count - result_count - counts["idsw"], gt_count),
            "moda": 100 * divide_or_nan(2 * tp_count - result_count, gt_count),
            "motp_m": divide_or_nan(counts["distance_m"], tp_count),
            "recall": 100 * divide_or_nan(tp_count, gt_count),
            "idf1": 100 * divide_or_nan(2 * idtp, gt_count + result_count),
            "idsw": counts["idsw"],
            "frag": counts["frag"],
            "idtp": idtp,
            "idfp": result_count - idtp,
            "idfn": gt_count - idtp,
        }
        metric_values["assa"][np.isnan(result_count)] = np.nan
        return metric_values

    def build_match_columns(self) -> dict[str, Any]:
        inputs, matches = self.inputs, self.matches
        rows = MatchRows(inputs, matches.matched, self.is_gt_counted, matches.result_mask)
        result_rows = np.append(inputs.results.rows, -1)
        return rows.build_columns() | {
            "instance": tokens.get_token_column(self.store, "instance", rows.gather_gt_values(self._ids.instances, -1)),
            "track_id": take_rows(inputs.raw_results.track_id, result_rows[rows.result_indices]),
            "switched_from": take_rows(
                inputs.raw_results.track_id, result_rows[rows.gather_gt_values(matches.switched_from, -1)]
            ),
        }


def _get_instance_rows(inputs: EvaluationInputs) -> IntArray:
    store, ground_truth = inputs.store, inputs.ground_truth
    instances = store.get_column("annotation", "instance")[ground_truth.rows]
    if (index := find_first_true(instances < 0)) is not None:
        token = tokens.get_tokens(store, "annotation", ground_truth.rows[index : index + 1])[0]
        raise MissingFieldError(f"Tracking needs identities, but {token} has none. Import the labels with track_id.")
    if (duplicate_indices := find_duplicate_pair(ground_truth.frames, instances)) is not None:
        duplicate_tokens = " and ".join(
            tokens.get_tokens(store, "annotation", np.sort(ground_truth.rows[duplicate_indices]))
        )
        raise LAA3DError(
            f"The annotations {duplicate_tokens} have the same track id and class. `laa3d check` lists all such."
        )
    return instances
