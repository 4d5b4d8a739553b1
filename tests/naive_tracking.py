"""CLEAR, Identity and HOTA on dense matrices, frame by frame; and the same input as TrackEval takes it."""

from collections import Counter

import numpy as np
from scipy.optimize import linear_sum_assignment

from tests.naive_detection import compute_distance, filter_rows


def match_optimal(weights):
    return [(t, r) for t, r in zip(*linear_sum_assignment(-weights), strict=True) if weights[t, r] > 0]


def build_sequences(all_gt_rows, all_results, name, protocol, is_selected=lambda row: True):
    """Return, for each sequence and frame, the ground-truth ids, the result ids and their similarity matrix."""
    gate_m, sides = (
        protocol.classes[name].track_gate_m,
        [filter_rows(s, name, protocol) for s in (all_gt_rows, all_results)],
    )
    sequences = {}
    for key in sorted({(row["sequence"], row["frame"]) for row in all_gt_rows}):
        ground_truth, results = ([row for row in side if (row["sequence"], row["frame"]) == key] for side in sides)
        distance_m = np.array([[compute_distance(a, b) for b in results] for a in ground_truth]).reshape(
            len(ground_truth), len(results)
        )
        similarity = np.maximum(0, 1 - distance_m / (2 * gate_m))
        is_counted = [is_selected(row) and row.get("visibility") != 0 for row in ground_truth]
        gt_by_result = {r: t for t, r in match_optimal(similarity * (similarity >= 0.5))}
        rows = [t for t in range(len(ground_truth)) if is_counted[t]]
        columns = [
            r
            for r, row in enumerate(results)
            if (is_counted[gt_by_result[r]] if r in gt_by_result else is_selected(row))
        ]
        ids = [ground_truth[t]["track_id"] for t in rows], [results[r]["track_id"] for r in columns]
        sequences.setdefault(key[0], []).append((*ids, similarity[np.ix_(rows, columns)]))
    return list(sequences.values())


def accumulate_clear(frames, total):
    last, previous_matches, match_history = {}, {}, {}
    for ids, tracks, similarity in frames:
        pairs = []
        if ids and tracks:
            bonus = np.array([[previous_matches.get(i) == track for track in tracks] for i in ids])
            pairs = match_optimal((1000 * bonus + similarity) * (similarity >= 0.5))
            previous_matches = {ids[t]: tracks[r] for t, r in pairs}
        for t, r in pairs:
            total.update(hits=1, unlike=1 - similarity[t, r], idsw=last.get(ids[t], tracks[r]) != tracks[r])
            last[ids[t]] = tracks[r]
        for t, i in enumerate(ids):
            match_history[i] = match_history.get(i, "") + ("x" if t in dict(pairs) else " ")
    total["frag"] += sum(max(len(text.split()) - 1, 0) for text in match_history.values())


def accumulate_identity(frames, total):
    shared = Counter((ids[t], tracks[r]) for ids, tracks, s in frames for t, r in np.argwhere(s >= 0.5))
    ids, tracks = ({pair[side] for pair in shared} for side in (0, 1))
    weights = np.array([[shared[i, track] for track in tracks] for i in ids], float).reshape(len(ids), len(tracks))
    total["idtp"] += sum(weights[pair] for pair in match_optimal(weights))


def accumulate_hota(frames, total):
    potential, count_by_id, count_by_track = Counter(), Counter(), Counter()
    for ids, tracks, s in frames:
        count_by_id.update(ids)
        count_by_track.update(tracks)
        for t, r in np.argwhere(s > 0):
            potential[ids[t], tracks[r]] += s[t, r] / (s[t].sum() + s[:, r].sum() - s[t, r])
    matched = []
    for ids, tracks, s in frames:
        aligned = [
            [potential[i, k] / (count_by_id[i] + count_by_track[k] - potential[i, k]) for k in tracks] for i in ids
        ]
        matched += [(ids[t], tracks[r], s[t, r]) for t, r in match_optimal(np.reshape(aligned, s.shape) * s)]
    for level in range(1, 20):
        for (i, k), count in Counter((i, k) for i, k, s in matched if s >= level / 20).items():
            total["matches", level] += count
            total["association", level] += count * count / (count_by_id[i] + count_by_track[k] - count)


def compute_metrics(sequences, gate_m):
    total = Counter()
    for frames in sequences:
        for metric in (accumulate_clear, accumulate_identity, accumulate_hota):
            metric(frames, total)
    ground_truth, results = (sum(len(frame[side]) for frames in sequences for frame in frames) for side in (0, 1))
    if not ground_truth:
        return None
    matches, association = (
        np.array([total[key, level] for level in range(1, 20)]) for key in ("matches", "association")
    )
    deta, assa = matches / (ground_truth + results - matches), association / np.maximum(matches, 1)
    errors = ground_truth + results - 2 * total["hits"]
    return {
        "hota": 100 * np.sqrt(deta * assa).mean(),
        "deta": 100 * deta.mean(),
        "assa": 100 * assa.mean(),
        "mota": 100 * (1 - (errors + total["idsw"]) / ground_truth),
        "moda": 100 * (1 - errors / ground_truth),
        "motp_m": 2 * gate_m * total["unlike"] / total["hits"] if total["hits"] else None,
        "idf1": 200 * total["idtp"] / (ground_truth + results),
        "idfp": results - total["idtp"],
        "idfn": ground_truth - total["idtp"],
        **{key: total[key] for key in ("idsw", "frag", "idtp")},
    }
