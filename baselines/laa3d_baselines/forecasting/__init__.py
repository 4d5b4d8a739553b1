"""Forecasters: 3 observed positions in, 10 out. A Kalman filter, and an LSTM on the shared trainer."""

from typing import TYPE_CHECKING

from laa3d_baselines.forecasting.kalman import KalmanForecaster
from laa3d_devkit.utils.imports import make_lazy_importers

__all__ = ["KalmanForecaster", "LSTMForecaster", "LSTMRecipe", "train_lstm"]

if TYPE_CHECKING:
    from laa3d_baselines.forecasting.lstm import LSTMForecaster
    from laa3d_baselines.forecasting.training import LSTMRecipe, train_lstm
else:
    _MODULE_BY_NAME = {"LSTMForecaster": "lstm", "LSTMRecipe": "training", "train_lstm": "training"}
    __getattr__, __dir__ = make_lazy_importers(__name__, _MODULE_BY_NAME)
