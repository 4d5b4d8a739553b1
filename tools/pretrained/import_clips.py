"""Convert clips with 2D boxes to a dataset for `laa3d-baselines train --also`.

    python tools/pretrained/import_clips.py CLIP_DIRECTORY ROOT

CLIP_DIRECTORY has `NAME.mp4` and `NAME_boxes.csv` (frame from 0, x, y, w, h in pixels). NAME contains DRONE,
HELICOPTER or BIRD. The recipe must list Bird in `data.background_classes`, as `zoomlaa-pretrained` does.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import av
import pandas as pd

from laa3d_devkit import LAA3D, Boxes2D, DatasetWriter
from laa3d_devkit.media import write_image

CATEGORY_AND_STEP_BY_KEYWORD = {"DRONE": ("MAV", 10), "HELICOPTER": ("Helicopter", 5), "BIRD": ("Bird", 5)}


def add_clip(writer: DatasetWriter, path: Path, root: Path, category: str, frame_step: int) -> None:
    """Extract every `frame_step`th frame of the clip `path` into `root`, and add it with boxes of `category`.

    A frame without a row is skipped, as it may show an unlabeled aircraft.
    """
    table = pd.read_csv(path.with_name(f"{path.stem}_boxes.csv")).query("w > 0 and h > 0").dropna()
    box2d = table.assign(x2=table.x + table.w, y2=table.y + table.h).groupby("frame")[["x", "y", "x2", "y2"]]
    box2d_by_frame = {number: rows.to_numpy() for number, rows in box2d}
    with av.open(str(path)) as container:
        frame_rate_hz = float(container.streams.video[0].average_rate)
        writer.add_sequence(path.stem, domain="real", frame_rate_hz=frame_rate_hz, source_video=path.name)
        for number, frame in enumerate(container.decode(video=0)):
            if number % frame_step == 0 and number in box2d_by_frame:
                image = f"images/{path.stem}/{number:06d}.jpg"
                write_image(root / image, frame.to_ndarray(format="rgb24"), quality=95)
                boxes = Boxes2D(box2d_by_frame[number], category=category)
                writer.add_frame(path.stem, number, boxes, image=image, image_size=(frame.width, frame.height))


def main() -> None:
    """Parse the command line and write the dataset."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clip_directory", type=Path)
    parser.add_argument("root", type=Path)
    arguments = parser.parse_args()
    clips = [
        (path, *category_and_step)
        for path in sorted(arguments.clip_directory.glob("*.mp4"))
        for keyword, category_and_step in CATEGORY_AND_STEP_BY_KEYWORD.items()
        if keyword in path.stem.upper()
    ]
    if not clips:
        parser.error(f"{arguments.clip_directory} has no .mp4 named with {', '.join(CATEGORY_AND_STEP_BY_KEYWORD)}.")
    with DatasetWriter(arguments.root) as writer:
        for path, category, frame_step in clips:
            add_clip(writer, path, arguments.root, category, frame_step)
    print(LAA3D(arguments.root))


if __name__ == "__main__":
    main()
