"""Export a detector's networks to ONNX and run them in onnxruntime. Pre- and postprocessing stay in Python."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from laa3d_baselines.checkpoint import Checkpoint, check_format_version
from laa3d_baselines.models import DetectionModel, restore_model
from laa3d_baselines.models.base import GraphSpec
from laa3d_devkit import LAA3DError
from laa3d_devkit.utils.atomic import write_file_atomically
from laa3d_devkit.utils.files import check_not_exists, read_text, resolve_path
from laa3d_devkit.utils.imports import import_optional
from laa3d_devkit.utils.typing import PathLike

METADATA_FILE_NAME = "detector.json"
FORMAT_VERSION = 1


class ExportMetadata(msgspec.Struct):
    """The contents of `detector.json`."""

    format_version: int
    recipe: dict[str, Any]
    data: dict[str, Any]


def export_onnx(checkpoint: PathLike, out: PathLike, *, force: bool = False) -> list[Path]:
    """Export a checkpoint's networks to ONNX.

    Args:
        checkpoint: A checkpoint file or a run directory.
        out: Output directory, which `Detector.load` and `predict` accept instead of a checkpoint.
        force: Overwrite existing files.

    Returns:
        The paths of the written files.
    """
    import_optional("onnxscript", "onnx")
    loaded_checkpoint, output_directory = Checkpoint.load(checkpoint), resolve_path(out)
    if not (
        graphs := restore_model(loaded_checkpoint.recipe, loaded_checkpoint.data, loaded_checkpoint.weights)
        .eval()
        .get_graph_specs()
    ):
        raise LAA3DError(
            f"{checkpoint} is a {loaded_checkpoint.recipe['model.kind']}. Only the kinds center and zoom export."
        )
    if Checkpoint.is_run_directory(output_directory):
        raise LAA3DError(f"{out} is a run directory, whose checkpoints would shadow the export. Choose another.")
    paths = [*(output_directory / f"{name}.onnx" for name in graphs), output_directory / METADATA_FILE_NAME]
    check_not_exists(*paths, force=force)
    with ExitStack() as stack:  # the files are renamed only after all are written
        metadata_path, *temporary_paths = (
            stack.enter_context(write_file_atomically(path)) for path in (paths[-1], *paths[:-1])
        )
        for graph, temporary_path in zip(graphs.values(), temporary_paths, strict=True):
            _export_graph(graph, temporary_path)
        fields = msgspec.to_builtins(ExportMetadata(FORMAT_VERSION, loaded_checkpoint.recipe, loaded_checkpoint.data))
        metadata_path.write_text(json.dumps(fields, indent=1), encoding="utf-8")
    return paths


def is_export(source: PathLike) -> bool:
    """Return whether `source` is a directory written by `export_onnx` that contains no checkpoint."""
    return (resolve_path(source) / METADATA_FILE_NAME).is_file() and not Checkpoint.is_run_directory(
        resolve_path(source)
    )


def load_export(source: PathLike) -> tuple[DetectionModel[Any], dict[str, Any]]:
    """Load the export directory `source` as a model that runs in onnxruntime on the CPU, and its flat recipe."""
    path = resolve_path(source) / METADATA_FILE_NAME
    try:
        metadata = msgspec.json.decode(read_text(path), type=ExportMetadata)
    except msgspec.DecodeError as error:
        raise LAA3DError(f"{path} is corrupt: {error}. Export it again.") from error
    check_format_version(path, metadata.format_version, FORMAT_VERSION)
    model = restore_model(metadata.recipe, metadata.data, None)
    for name, graph in model.get_graph_specs().items():
        setattr(
            graph.module, graph.method_name, _load_onnx_function(path.with_name(f"{name}.onnx"), list(graph.inputs))
        )
    return model, metadata.recipe


class _MethodModule(nn.Module):
    """Exposes a method as `forward`, the only entry point that the ONNX exporter accepts."""

    def __init__(self, graph: GraphSpec) -> None:
        super().__init__()
        self.owner, self.method = graph.module, graph.method_name

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        return getattr(self.owner, self.method)(*inputs)


def _export_graph(graph: GraphSpec, path: Path) -> None:
    module, inputs = _MethodModule(graph).eval(), tuple(graph.inputs.values())
    dynamic_axes = tuple(
        dict.fromkeys(graph.dynamic_axes.get(name, ()), torch.export.Dim.AUTO) for name in graph.inputs
    )
    with torch.no_grad():
        torch.onnx.export(
            module,
            inputs,
            path,
            input_names=list(graph.inputs),
            output_names=list(module(*inputs)),
            dynamic_shapes=(dynamic_axes,),
            dynamo=True,
            external_data=False,
            verbose=False,
        )


def _load_onnx_function(path: Path, input_names: list[str]) -> Callable[..., dict[str, Tensor]]:
    runtime = import_optional("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the sessions share the cores
    try:
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common base
        raise LAA3DError(f"{path} is missing or corrupt. Export it again.") from error
    output_names = [output.name for output in session.get_outputs()]

    def run(*inputs: Tensor) -> dict[str, Tensor]:
        arrays = session.run(None, {name: tensor.numpy() for name, tensor in zip(input_names, inputs, strict=True)})
        return dict(zip(output_names, map(torch.from_numpy, arrays), strict=True))

    return run
