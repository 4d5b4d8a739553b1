"""Necks of the YOLO models."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


def build_conv_block(input_width: int, output_width: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    """Build a convolution with batch normalization and SiLU."""
    convolution = nn.Conv2d(input_width, output_width, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_width), nn.SiLU())


class Passthrough(nn.Module):
    """YOLOv2's passthrough layer: one map at stride 32, with the stride-16 cells stacked into its channels."""

    def __init__(self, widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.widths, narrow = [width], max(width // 16, 16)
        self.fine = nn.Sequential(build_conv_block(widths[0], narrow), nn.PixelUnshuffle(2))
        self.coarse = nn.Sequential(build_conv_block(widths[1], width, 3), build_conv_block(width, width, 3))
        self.merge = build_conv_block(4 * narrow + width, width, 3)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        return [self.merge(torch.cat([self.fine(levels[0]), self.coarse(levels[1])], 1))]


class CrossStage(nn.Module):
    """A cross-stage partial (CSP) layer: half of the channels pass through the bottlenecks and half bypass them."""

    def __init__(self, input_width: int, output_width: int, block_count: int) -> None:
        super().__init__()
        half = output_width // 2
        self.split = build_conv_block(input_width, output_width)
        self.merge = build_conv_block(output_width, output_width)
        self.blocks = nn.Sequential(
            *(nn.Sequential(build_conv_block(half, half), build_conv_block(half, half, 3)) for _ in range(block_count))
        )

    def forward(self, *feature_maps: Tensor) -> Tensor:
        main_branch, bypass = self.split(torch.cat(feature_maps, 1)).chunk(2, 1)
        return self.merge(torch.cat([self.blocks(main_branch), bypass], 1))


class PyramidPooling(nn.Module):
    """SPPF: concatenates the map with its max-pooled copies over 5, 9 and 13 cells."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.narrow = build_conv_block(input_width, output_width // 2)
        self.merge = build_conv_block(2 * output_width, output_width)

    def forward(self, level: Tensor) -> Tensor:
        pooled = [self.narrow(level)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, stride=1, padding=2))
        return self.merge(torch.cat(pooled, 1))


class PathAggregation(nn.Module):
    """PAN over three levels: top-down, then bottom-up. `skip` adds a backbone connection to the bottom-up path."""

    def __init__(self, widths: Sequence[int], width: int, block_count: int, *, skip: bool) -> None:
        super().__init__()
        fine, middle, coarse = self.widths = [width, 2 * width, 4 * width]
        self.skip = skip
        self.top = nn.Sequential(PyramidPooling(widths[2], coarse), build_conv_block(coarse, middle))
        self.inner, self.narrow = CrossStage(middle + widths[1], middle, block_count), build_conv_block(middle, fine)
        self.fine, self.halve_fine = CrossStage(fine + widths[0], fine, block_count), build_conv_block(fine, fine, 3, 2)
        self.middle = CrossStage(2 * fine + skip * widths[1], middle, block_count)
        self.halve_middle = build_conv_block(middle, middle, 3, 2)
        self.coarse = CrossStage(2 * middle, coarse, block_count)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        top = self.top(levels[2])
        inner = self.narrow(self.inner(functional.interpolate(top, scale_factor=2), levels[1]))
        fine = self.fine(functional.interpolate(inner, scale_factor=2), levels[0])
        middle = self.middle(self.halve_fine(fine), inner, *([levels[1]] if self.skip else []))
        return [fine, middle, self.coarse(self.halve_middle(middle), top)]
