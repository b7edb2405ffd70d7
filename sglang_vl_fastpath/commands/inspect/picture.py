"""Draws stock's view of a file beside ours, from the very patches that the tower would get."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont

from sglang_vl_fastpath.commands.inspect.report import SIDES
from sglang_vl_fastpath.commands.inspect.views import View
from sglang_vl_fastpath.processor.models.hf_config import HfProcessorConfig

_PANEL_WIDTH = 720  # the most, unless a sheet needs more for its smallest tiles
_LEAST_PANEL_WIDTH = 320
_LEAST_TILE_WIDTH = 96
_GAP = 8
_LINE = 22  # the height of a line of text
_PAPER = (222, 226, 232)  # neither white nor black, so that a blank page shows


class _Tile(NamedTuple):
    image: Image.Image
    label: str


def side_by_side(views: Sequence[View], config: HfProcessorConfig) -> Image.Image:
    """Returns one picture with a panel for each view. All tiles have one scale, so sizes can be compared."""
    tiles_by_view = [list(_tiles(view, config)) for view in views]
    columns = math.ceil(math.sqrt(max(map(len, tiles_by_view))))
    widest = max(tile.image.width for tiles in tiles_by_view for tile in tiles)
    scale = min(max(_PANEL_WIDTH / columns - _GAP, _LEAST_TILE_WIDTH) / widest, 1)
    panels = [
        _panel(side, view, tiles, columns, scale) for side, view, tiles in zip(SIDES, views, tiles_by_view)
    ]

    width = sum(panel.width + 2 * _GAP for panel in panels)
    sheet = Image.new("RGB", (width, max(panel.height for panel in panels) + _GAP), _PAPER)
    left = _GAP
    for panel in panels:
        sheet.paste(panel, (left, _GAP))
        left += panel.width + 2 * _GAP
    return sheet


def frames_of(
    feature: torch.Tensor, size_hw: tuple[int, int], config: HfProcessorConfig
) -> Iterator[Image.Image]:
    """Yields the frames that were cut into these patches. An image has each of its frames alike."""
    side, merge = config.patch_size, config["merge_size"]
    height, width = size_hw
    blocks = (height // side // merge, width // side // merge, merge, merge)
    black, white = config.value_table[:, 0, None, None], config.value_table[:, 255, None, None]
    for step in feature.reshape(-1, *blocks, 3, config.temporal_patch_size, side, side):
        for frame in step.permute(5, 4, 0, 2, 6, 1, 3, 7).reshape(-1, 3, height, width):
            pixels = ((frame - black) / (white - black) * 255).round().clamp(0, 255)
            yield Image.fromarray(pixels.to(torch.uint8).permute(1, 2, 0).numpy())


def _tiles(view: View, config: HfProcessorConfig) -> Iterator[_Tile]:
    for page, (entry, feature) in enumerate(zip(view.entries, view.features), 1):
        labels = [f"page {page}" if len(view.entries) > 1 else ""]
        if entry["kind"] == "video":
            labels = [f"{seconds:.2f} s" for seconds in entry["frame_seconds"]]
        for frame, label in zip(frames_of(feature, (entry["height"], entry["width"]), config), labels):
            yield _Tile(frame, label)


def _panel(side: str, view: View, tiles: Sequence[_Tile], columns: int, scale: float) -> Image.Image:
    images = [
        tile.image.resize([max(round(length * scale), 1) for length in tile.image.size]) for tile in tiles
    ]
    label_height = _LINE if any(tile.label for tile in tiles) else 0
    cell_width = max((image.width for image in images), default=0) + _GAP
    cell_height = max((image.height for image in images), default=0) + _GAP + label_height
    if view.refusal:
        heading = textwrap.wrap(f"{side} refuses it. {view.refusal}", 40)
    else:
        first = view.entries[0]
        tokens = sum(entry["tokens"] for entry in view.entries)
        heading = [f"{side}: {first['width']}x{first['height']}, {tokens:,} tokens"]

    top = _LINE * len(heading) + _GAP // 2
    width = max(min(columns, len(images)) * cell_width - _GAP, _LEAST_PANEL_WIDTH)
    panel = Image.new("RGB", (width, top + math.ceil(len(images) / columns) * cell_height), _PAPER)
    draw = ImageDraw.Draw(panel)
    font = ImageFont.load_default(16)
    for number, line in enumerate(heading):
        draw.text((0, number * _LINE), line, "black", font)
    for number, (tile, image) in enumerate(zip(tiles, images)):
        row, column = divmod(number, columns)
        corner = column * cell_width, top + row * cell_height
        panel.paste(image, corner)
        draw.text((corner[0], corner[1] + image.height + 2), tile.label, "black", font)
    return panel
