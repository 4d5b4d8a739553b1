"""Run a trained model on images."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike

from laa3d_baselines.checkpoint import Checkpoint
from laa3d_baselines.config.recipe import Recipe
from laa3d_baselines.config.sections import Precision
from laa3d_baselines.data.frames import InputFrame
from laa3d_baselines.data.image_ops import fit_camera, stack_images
from laa3d_baselines.devices import make_autocast_context, select_device, select_dtype
from laa3d_baselines.inference.cuda_graphs import enable_cuda_graphs
from laa3d_baselines.inference.onnx_export import is_export, load_export
from laa3d_baselines.models import DetectionModel, restore_model
from laa3d_baselines.models.base import ModelInputs
from laa3d_baselines.models.prior import NO_PRIOR, AircraftPrior
from laa3d_devkit import Boxes, Camera, LAA3DError
from laa3d_devkit.media import as_image
from laa3d_devkit.utils.parallel import prefetch_map
from laa3d_devkit.utils.typing import PathLike

SCORING_MIN_SCORE = 0.02
"""Score threshold for evaluation. It is low, as low-score boxes add recall without lowering AP."""
CONFIDENT_MIN_SCORE = 0.3

_CUDA_BATCH_SIZE, _CUDA_READER_COUNT = 8, 8

T = TypeVar("T")


class Detector:
    """A monocular 3D aircraft detector.

    detector = Detector.load("runs/monolaa")
    boxes = detector(image, K)
    """

    def __init__(self, model: DetectionModel[Any], input_size: tuple[int, int], precision: Precision = "auto") -> None:
        self.model, self.input_size = model.eval(), input_size
        self.device = next(model.parameters()).device
        self.dtype = select_dtype(model.resolve_precision(precision), self.device)

    @classmethod
    def load(cls, checkpoint: PathLike, device: str | None = None, precision: Precision = "auto") -> Detector:
        """Load a trained detector.

        Args:
            checkpoint: A checkpoint file, a run directory (its best checkpoint), or a directory written by
                `export_onnx`, which runs in onnxruntime on the CPU in float32.
            device: PyTorch device name. The default is CUDA if available.
            precision: `fp32`, `bf16`, `fp16`, or `auto` for half precision where the hardware supports it.
        """
        if is_export(checkpoint):
            if device not in (None, "cpu") or precision not in ("auto", "fp32"):
                raise LAA3DError(f"{checkpoint} is an export, which runs here on the CPU in fp32. Load its checkpoint.")
            model, recipe = load_export(checkpoint)
            return cls(model, Recipe().replace(recipe).data.input_size, "fp32")
        torch_device, loaded_checkpoint = select_device(device), Checkpoint.load(checkpoint)
        model = prepare_for_inference(
            restore_model(loaded_checkpoint.recipe, loaded_checkpoint.data, loaded_checkpoint.weights), torch_device
        )
        return cls(model, Recipe().replace(loaded_checkpoint.recipe).data.input_size, precision)

    def __call__(
        self,
        image: ArrayLike,
        K: ArrayLike | Camera,
        min_score: float = CONFIDENT_MIN_SCORE,
        *,
        span_m: float | None = None,
        aircraft_type: str | None = None,
    ) -> Boxes:
        """Detect aircraft in one image.

        Args:
            image: (H, W, 3) RGB image.
            K: (3, 3) intrinsic matrix, or a `Camera`.
            min_score: Score threshold.
            span_m: The aircraft's longest side, if known. The range then does not depend on the predicted type.
            aircraft_type: The aircraft's type, if known, instead of `span_m`. Only for ZoomLAA.

        Returns:
            Boxes in camera coordinates, sorted by descending score.
        """
        pixels, prior = as_image(image), AircraftPrior(span_m, aircraft_type)
        if K is None:
            raise LAA3DError(
                "K is None, but a range needs the camera. Pass K, or Camera.from_fov(width, height, hfov_deg=...)."
            )
        camera = K if isinstance(K, Camera) else Camera.from_matrix(K, pixels.shape[1], pixels.shape[0])
        return self.detect(self.upload(self.read([InputFrame("The image", camera, pixels)])), min_score, prior)[0]

    def read(self, frames: Sequence[InputFrame]) -> ModelInputs:
        """Decode `frames` and resize them to the input size, in pinned memory for CUDA (stage 1 of 3)."""
        cameras = [fit_camera(frame.camera, self.input_size) for frame in frames]
        originals = [frame.preload_image() for frame in frames] if self.model.needs_originals else []
        images = torch.from_numpy(stack_images(list(map(InputFrame.load_image, originals or frames, cameras))))
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):  # a reader thread would otherwise pin through the first GPU
                images = images.pin_memory()
        return ModelInputs(images, cameras, originals)

    def upload(self, inputs: ModelInputs) -> ModelInputs:
        """Copy `inputs` to the device (stage 2 of 3)."""
        return inputs._replace(images=inputs.images.to(self.device, non_blocking=True))

    def detect(self, inputs: ModelInputs, min_score: float, prior: AircraftPrior = NO_PRIOR) -> list[Boxes]:
        """Return the boxes with a score of at least `min_score` for each frame of `inputs` (stage 3 of 3)."""
        with self.enter_inference_mode():
            return self.model.detect_with_prior(inputs, min_score, prior)

    @contextmanager
    def enter_inference_mode(self) -> Iterator[None]:
        """Disable gradients and select the detector's precision, for direct calls of `model`."""
        with torch.inference_mode(), make_autocast_context(self.device, self.dtype):
            yield

    def stream(
        self, frames: Iterable[InputFrame], min_score: float = SCORING_MIN_SCORE, prior: AircraftPrior = NO_PRIOR
    ) -> Iterator[tuple[InputFrame, Boxes]]:
        """Yield each of `frames` with its boxes that reach `min_score`, in order. Threads prefetch the images."""
        return self.map_frames(frames, lambda inputs: self.detect(inputs, min_score, prior))

    def map_frames(
        self, frames: Iterable[InputFrame], infer: Callable[[ModelInputs], Sequence[T]]
    ) -> Iterator[tuple[InputFrame, T]]:
        """Yield each of `frames` with its output from `infer`, which is called on batches in inference mode."""
        batch_size, reader_count = (
            (_CUDA_BATCH_SIZE, _CUDA_READER_COUNT) if self.device.type == "cuda" else (self.model.cpu_batch_size, 1)
        )
        frame_iterator = iter(frames)
        batches = iter(lambda: list(islice(frame_iterator, batch_size)), [])
        for batch, inputs in prefetch_map(lambda batch: (batch, self.read(batch)), batches, reader_count, reader_count):
            with self.enter_inference_mode():
                outputs = infer(self.upload(inputs))
            yield from zip(batch, outputs, strict=True)


def prepare_for_inference(model: DetectionModel[Any], device: torch.device) -> DetectionModel[Any]:
    """Move `model` to `device` in channels-last format, and enable CUDA graphs on a GPU."""
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if device.type == "cuda":
        enable_cuda_graphs(model, device)
    return model
