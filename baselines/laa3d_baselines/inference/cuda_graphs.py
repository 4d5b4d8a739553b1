"""Capture a detector's networks as CUDA graphs. At batch size 1, kernel launch overhead dominates the latency."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laa3d_baselines.models import DetectionModel

MAX_CAPTURED_SHAPES = 16
"""Per network. Inputs of further shapes run eagerly."""

_LOCK = threading.Lock()  # a process can capture only one graph at a time

_Network = Callable[..., dict[str, Tensor]]


def enable_cuda_graphs(model: DetectionModel[Any], device: torch.device) -> None:
    """Make `model` capture its networks as CUDA graphs on `device` during inference, and replay them afterwards."""
    for graph in model.get_graph_specs().values():
        setattr(graph.module, graph.method_name, _CudaGraphRunner(getattr(graph.module, graph.method_name), device))


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: dict[str, Tensor]


class _CudaGraphRunner:
    """Runs an input shape eagerly on its first occurrence, and captures a graph on its second."""

    def __init__(self, network: _Network, device: torch.device) -> None:
        # The module references this runner; a reference cycle would keep a deleted model in GPU memory.
        self._network: Callable[[], Any] = weakref.WeakMethod(network)
        self._device = device
        self._captured_graphs: dict[Hashable, _CapturedGraph | None] = {}
        # The graphs share one memory pool, as each output is copied before the next replay.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]:
        if not torch.is_inference_mode_enabled():
            return self._network()(*inputs)
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
        key = (dtype, *(tensor.shape for tensor in inputs))
        with _LOCK, torch.cuda.device(self._device):
            if key not in self._captured_graphs:
                if len(self._captured_graphs) < MAX_CAPTURED_SHAPES:
                    self._captured_graphs[key] = None
                return self._network()(*inputs)
            captured = self._captured_graphs[key] = self._captured_graphs[key] or self._capture_graph(inputs, dtype)
            for static_input, values in zip(captured.inputs, inputs, strict=True):
                static_input.copy_(values)
            captured.graph.replay()
            return {name: values.clone() for name, values in captured.outputs.items()}

    def _capture_graph(self, inputs: tuple[Tensor, ...], dtype: torch.dtype | None) -> _CapturedGraph:
        graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        gc.collect()  # freeing another graph during capture would invalidate it
        # Autocast's cached weights would be freed while the graph needs them.
        with torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):  # warm-up: cuBLAS and cuDNN initialize per thread
                self._network()(*static_inputs)
            # Reader threads continue to pin memory during capture.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                return _CapturedGraph(graph, static_inputs, self._network()(*static_inputs))
