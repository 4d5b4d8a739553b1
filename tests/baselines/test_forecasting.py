import numpy as np
import pytest
from numpy.testing import assert_allclose

from laa3d_baselines.config.sections import TrainSettings
from laa3d_baselines.forecasting import KalmanForecaster, LSTMForecaster, LSTMRecipe, train_lstm
from laa3d_devkit import LAA3DError
from laa3d_devkit.eval import evaluate_forecast, forecast_windows
from tests.scenes import make_box_row, make_dataset

STILL = {f"camera_{part}": 0 for part in ("x", "y", "z", "qx", "qy", "qz")} | {"camera_qw": 1}


def make_circle_windows(seed, split, turn_rad=0.0, shift_m=0.0):
    rng, rows = np.random.default_rng(seed), []
    for track_id in range(20):
        radius_m, rate, phase = rng.uniform(5, 20), rng.uniform(-0.08, 0.08), rng.uniform(0, 7) + turn_rad
        for n in range(20):
            x, y = radius_m * np.cos(phase + rate * n) + shift_m, radius_m * np.sin(phase + rate * n)
            rows.append(
                make_box_row(
                    x, y, 30, frame=n, sequence=split, split=split, track_id=track_id, frame_rate_hz=10, **STILL
                )
            )
    return rows


def test_kalman_forecast_is_bounded_by_linear_extrapolations():
    history_m = np.random.default_rng(0).normal(size=(4, 3, 3))
    line = np.polynomial.polynomial.polyfit(range(3), history_m.transpose(1, 0, 2).reshape(3, -1), 1)
    fitted_m = (line[0] + line[1] * np.arange(3, 13)[:, None]).reshape(10, 4, 3).transpose(1, 0, 2)
    assert_allclose(KalmanForecaster(1e-9).predict(history_m), fitted_m, atol=1e-5)
    # With exact measurements, white acceleration makes the path a natural cubic spline.
    speed_m = history_m[:, 2:] - history_m[:, 1:2] + np.diff(history_m, 2, axis=1) / 4
    assert_allclose(
        KalmanForecaster(1e5).predict(history_m), history_m[:, 2:] + speed_m * np.arange(1, 11)[:, None], atol=0.02
    )


def test_kalman_fit_downweights_noisy_positions(tmp_path):
    rng = np.random.default_rng(0)
    noisy = forecast_windows(
        make_dataset(
            tmp_path / "a", [make_box_row(*rng.normal((n, 0, 50), 0.3), frame=n, track_id=1) for n in range(200)]
        )
    )
    curved = forecast_windows(make_dataset(tmp_path / "b", make_circle_windows(0, "train")))
    assert KalmanForecaster.fit(noisy).noise_ratio < 1 < 100 < KalmanForecaster.fit(curved).noise_ratio


def test_lstm_learns_turns_with_yaw_equivariance(tmp_path):
    ds = make_dataset(
        tmp_path / "ds",
        make_circle_windows(0, "train") + make_circle_windows(1, "val") + make_circle_windows(1, "moved", 1.0, 500),
    )
    train, val, moved = (forecast_windows(ds, split=name) for name in ("train", "val", "moved"))
    recipe = LSTMRecipe(train=TrainSettings(samples=40_000, batch_size=1, lr=1e-2, workers=0, precision="fp32"))
    lstm = LSTMForecaster.load(train_lstm(train, tmp_path / "run", val=val, recipe=recipe).folder)
    learnt, filtered = (
        evaluate_forecast(ds, model(val), split="val").all.ade_m for model in (lstm, KalmanForecaster.fit(train))
    )
    assert learnt < filtered / 2
    assert evaluate_forecast(ds, lstm(moved), split="moved").all.ade_m == pytest.approx(learnt, rel=1e-3)


def test_lstm_load_rejects_detector_checkpoint(run):
    with pytest.raises(LAA3DError, match="no forecaster's checkpoint"):
        LSTMForecaster.load(run)
