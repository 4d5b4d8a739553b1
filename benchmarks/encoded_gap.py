"""Measure the part of the domain gap that is due to compression: python benchmarks/encoded_gap.py CLIPS

Twelve simulated clear-day sequences are encoded like the clips of the Drone Detection Dataset, and compared with them.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import av

from laa3d_devkit import sim
from laa3d_devkit.analysis import domain_gap

SIZE, RATE_HZ, BITS_PER_S = (640, 512), 30, 190_000


def main(work_directory: Path, clips: str) -> None:
    splits = [{"name": "train", "sequences": 12, "frames": 60}]
    ds = sim.simulate(
        work_directory / "frames", splits=splits, image_size=SIZE, frame_rate_hz=RATE_HZ, conditions=["clear"]
    )
    (work_directory / "encoded").mkdir()
    for sequence in ds.sequence:
        with av.open(str(work_directory / "encoded" / f"{sequence.name}.mp4"), "w") as video:
            stream = video.add_stream("libx264", RATE_HZ, width=SIZE[0], height=SIZE[1], bit_rate=BITS_PER_S)
            for sample in ds.iter_frames(sequence):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(sample.image, "rgb24")))
            video.mux(stream.encode(None))
    for variant in ("frames", "encoded"):
        print(domain_gap(work_directory / variant, clips, names=[variant, "real"])._build_tables()[0], end="\n\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), sys.argv[1])
