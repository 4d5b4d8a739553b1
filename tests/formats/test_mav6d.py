import pytest

from laa3d_devkit import LAA3D, LAA3DError
from laa3d_devkit.formats import import_dataset

START_NS = 1_650_000_000_000_000_000


def write_drone(root, camera_start_ns=START_NS):
    for flight in ("01/0101", "01/0102", "02/0201"):
        (directory := root / "labels" / flight).mkdir(parents=True)
        for index in range(2):
            camera_ns, drone_ns = camera_start_ns + index * 50_000_000, START_NS + 4_000_000 + index * 50_000_000
            (directory / f"{index + 1}.txt").write_text(f"{camera_ns} 0 0 0 0 0 0 1 {drone_ns} 0.5 0.2 1.5 0 0 0 1\n")
    return root


def import_mav6d(tmp_path):
    import_dataset("mav6d", tmp_path / "src", tmp_path / "ds")
    return LAA3D(tmp_path / "ds")


@pytest.mark.parametrize(("camera_start_ns", "expected_offset_s"), [(START_NS, 0), (0, 0.004)])
def test_import_reads_the_time_of_each_label_line(camera_start_ns, expected_offset_s, tmp_path):
    write_drone(tmp_path / "src/mavic2", camera_start_ns)
    frames = import_mav6d(tmp_path).select(sequence="mavic2/01/0101").frame
    assert [frame.number for frame in frames] == [1, 2]
    offsets_s = [frame.timestamp - 1_650_000_000 for frame in frames]
    assert offsets_s == pytest.approx([expected_offset_s, expected_offset_s + 0.05], abs=1e-6)


@pytest.mark.parametrize("directory", [".", "split"])
@pytest.mark.parametrize(
    ("text", "expected_frames"),
    [
        ("/home/me/MAV6D/phantom4/JPEGImages/01/0101/2.jpg\n02/0201/1.jpg\n", ["01/0101/2", "02/0201/1"]),
        ("\ufeffD:\\my data\\JPEGImages\\01\\0102\\1.JPG\r\n\r\n", ["01/0102/1"]),
        ("02\n01/0102/\n", ["01/0102/1", "01/0102/2", "02/0201/1", "02/0201/2"]),
    ],
)
def test_import_reads_split_files(directory, text, expected_frames, tmp_path):
    for drone, content in (("phantom4", text), ("mavic2", "01/0101/1.jpg")):
        (split_directory := write_drone(tmp_path / "src" / drone) / directory).mkdir(exist_ok=True)
        (split_directory / "train.txt").write_bytes(content.encode())
    (tmp_path / "src/phantom4/README.txt").write_text("Not a split.")
    dataset = import_mav6d(tmp_path)
    assert dataset.splits == ["train"]
    expected_tokens = ["mavic2/01/0101/1", *(f"phantom4/{frame}" for frame in expected_frames)]
    assert [frame.token for frame in dataset.select(split="train").frame] == expected_tokens


def test_import_rejects_a_split_entry_without_a_frame(tmp_path):
    (write_drone(tmp_path / "src/phantom4") / "test.txt").write_text("01/0101/1.jpg\n01/0101/9.jpg\n")
    with pytest.raises(LAA3DError, match=r"test\.txt, line 2: '01/0101/9\.jpg' matches no"):
        import_mav6d(tmp_path)
