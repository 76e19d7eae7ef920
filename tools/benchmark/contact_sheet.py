"""One picture of every backend's image, each with a map of where it differs from the baseline's."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..harness.formatting import format_seconds
from ..harness.row import BASELINE, Row
from .report import Case

CELL = 384  # pixels, for the longer side of an image
COLUMNS = 4
GAP, LINE = 10, 22
FULL_SCALE = 0.25  # the difference that is drawn brightest; fixed, so that sheets can be compared
BACKGROUND, TEXT, MUTED = (28, 28, 30), (240, 240, 240), (170, 170, 175)
WARM, HOT = "#e4572e", "#fff7b2"


def contact_sheet(case: Case, images: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Images are H, W, 3 in 0..1, by backend. Returns ComfyUI's 1, H, W, 3: the baseline first, then by rank."""
    rows = sorted((row for row in case.rows if row.backend in images), key=lambda row: row.backend != BASELINE)
    height, width, _ = images[rows[0].backend].shape
    size = tuple(max(1, round(side * CELL / max(width, height))) for side in (width, height))
    columns = min(COLUMNS, len(rows))
    card_height = 2 * (LINE + size[1]) + LINE + GAP
    sheet = Image.new(
        "RGB", (columns * (CELL + GAP) + GAP, math.ceil(len(rows) / columns) * card_height + GAP + LINE), BACKGROUND
    )
    draw = ImageDraw.Draw(sheet)
    for index, row in enumerate(rows):
        left, top = GAP + index % columns * (CELL + GAP), GAP + index // columns * card_height
        image = _displayable(images[row.backend])
        _write(draw, left, top, row.backend + " (winner)" * (row.backend == case.winner), TEXT)
        _write(draw, left, top + LINE, _speed(row), MUTED)
        sheet.paste(_picture(image, size), (left, top + 2 * LINE))
        top += 2 * LINE + size[1]
        if row.backend == BASELINE or BASELINE not in images:
            continue
        difference = image - _displayable(images[BASELINE])
        _write(draw, left, top, _likeness(difference), MUTED)
        heat = _picture((difference.abs().amax(-1) / FULL_SCALE).clamp(max=1).sqrt(), size)
        sheet.paste(ImageOps.colorize(heat, "black", HOT, mid=WARM), (left, top + LINE))
    legend = f"Maps: black is equal to {BASELINE}, brightest is {FULL_SCALE:.0%} off."
    _write(draw, GAP, sheet.height - LINE - GAP // 2, legend, MUTED)
    return torch.from_numpy(np.array(sheet)).float().div(255)[None]


def _displayable(image: torch.Tensor) -> torch.Tensor:
    return image[..., :3].float().cpu().nan_to_num(0.0).clamp(0, 1)  # NaN is black, as in a saved image.


def _picture(values: torch.Tensor, size: tuple[int, ...]) -> Image.Image:
    return Image.fromarray(values.mul(255).round().byte().numpy()).resize((size[0], size[1]), Image.Resampling.LANCZOS)


def _speed(row: Row) -> str:
    if row.seconds is None:
        return row.status
    return f"{format_seconds(row.seconds)} per step" + (f", {row.speedup:.2f}x" if row.speedup else "")


def _likeness(difference: torch.Tensor) -> str:
    mean_square = difference.square().mean().item()
    return f"PSNR {-10 * math.log10(mean_square):.1f} dB against {BASELINE}" if mean_square else f"same as {BASELINE}"


def _write(draw: ImageDraw.ImageDraw, left: int, top: int, text: str, colour: tuple[int, int, int]) -> None:
    draw.text((left, top + 2), text, fill=colour, font=ImageFont.load_default(15))
