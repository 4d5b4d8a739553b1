import pytest

from laa3d_devkit import LAA3D
from laa3d_devkit.labeling import Session
from laa3d_devkit.labeling.actions import Accept
from tests.scenes import make_box_row, make_dataset, make_empty_frame


@pytest.mark.parametrize("aircraft_type", ["in-dataset", "racer", "unknown-to-both"])
@pytest.mark.parametrize("whole_track", [False, True])
def test_accept_preserves_aircraft_type(tmp_path, aircraft_type, whole_track):
    root = make_dataset(
        tmp_path,
        [
            make_box_row(sequence="other", aircraft_type="in-dataset"),
            *(make_empty_frame(frame, labelled=False) for frame in range(3)),
        ],
    ).root
    prelabels = [make_box_row(frame=frame, track_id="4", aircraft_type=aircraft_type) for frame in range(3)]
    with Session(root, prelabels) as session:
        assert [item["aircraft_type"] for item in session.draw("s", 1)["boxes"]] == [aircraft_type]
        key = session.apply("s", Accept(1, 1, whole_track=whole_track))["key"]
        assert session.draw("s", 1, key)["boxes"][0]["aircraft_type"] == aircraft_type
    annotations = LAA3D(root).select(sequence="s").annotation
    assert [item.aircraft_type for item in annotations] == [aircraft_type] * (3 if whole_track else 1)


def test_accept_preserves_type_of_joined_track(tmp_path):
    root = make_dataset(tmp_path, [make_box_row(track_id="1", aircraft_type="labelled"), make_empty_frame(1)]).root
    with Session(
        root, [make_box_row(frame=frame, track_id="4", aircraft_type="predicted") for frame in range(2)]
    ) as session:
        session.apply("s", Accept(1, 1))
    assert [(item.track_id, item.aircraft_type) for item in LAA3D(root).annotation] == [("1", "labelled")] * 2
