"""Reference geometry, one box at a time, on SciPy and Shapely."""

import itertools

import numpy as np
import shapely
from scipy.optimize import linprog
from scipy.spatial import ConvexHull, HalfspaceIntersection
from scipy.spatial.transform import Rotation


def to_matrix(wxyz):
    return Rotation.from_quat(np.roll(wxyz, -1)).as_matrix()


def compute_corners(center, size, wxyz):
    signs = np.array(list(itertools.product([-0.5, 0.5], repeat=3)))
    return (signs * size) @ to_matrix(wxyz).T + center


def compute_outline(center, size, wxyz, K):
    points = compute_corners(center, size, wxyz)
    front = [p for p in points if p[2] >= 0.05]
    cuts = [a + (b - a) * (0.05 - a[2]) / (b[2] - a[2]) for a in front for b in points if b[2] < 0.05]
    return shapely.MultiPoint([(K @ p)[:2] / p[2] for p in front + cuts]).convex_hull


def compute_box2d(center, size, wxyz, K, width, height):
    visible = compute_outline(center, size, wxyz, K).intersection(shapely.box(0, 0, width, height))
    return visible.bounds if visible.area > 0 else None


def compute_iou_3d(a, b):
    planes = []
    for box in (a, b):
        for axis, half in zip(to_matrix(box.rotation).T, box.size / 2, strict=True):
            planes += [[*normal, -normal @ box.center - half] for normal in (axis, -axis)]
    planes = np.array(planes)
    ball = linprog([0, 0, 0, -1], np.c_[planes[:, :3], np.ones(12)], -planes[:, 3], bounds=(None, None)).x
    if ball[3] < 1e-7:
        return 0.0
    intersection = ConvexHull(HalfspaceIntersection(planes, ball[:3]).intersections).volume
    return intersection / (a.size.prod() + b.size.prod() - intersection)
