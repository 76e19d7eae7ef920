"""Tells the tiles of a latent apart by what they hold. The packs that cut them do not say where they lie."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

SAMPLES = 4096  # Unrelated tiles then correlate by about 0.02.
LEAST_CORRELATION = 0.2


class _Sighting(NamedTuple):
    step: int
    grain: Tensor


class LatentTiles:
    """Those of one conditioning and size. Most of a tile's grain lasts from one step to the next."""

    def __init__(self) -> None:
        self._known: dict[int, _Sighting] = {}
        self._numbers = itertools.count()

    def number_of(self, x: Tensor, step: int) -> int:
        """A tile that has moved gets a new one."""
        grain, number = _grain(x), self._only_one(step)
        if number is None:
            number = self._likest(grain)
        if number is None:
            number = next(self._numbers)
        # A cache may skip steps, so it is the last step with any tile that counts.
        last = max((seen.step for seen in self._known.values() if seen.step < step), default=step)
        self._known = {known: seen for known, seen in self._known.items() if seen.step >= last}
        self._known[number] = _Sighting(step, grain)
        return number

    def _only_one(self, step: int) -> int | None:
        """A latent that is not cut up is known without a look, even if the sampler renews all its noise."""
        return next((known for known, seen in self._known.items() if len(self._known) == 1 and seen.step != step), None)

    def _likest(self, grain: Tensor) -> int | None:
        if not self._known:
            return None
        grains = torch.stack([seen.grain.to(grain.device) for seen in self._known.values()])
        correlations = dict(zip(self._known, torch.cosine_similarity(grains, grain[None]).tolist(), strict=True))
        likest = max(correlations, key=correlations.__getitem__)
        return likest if correlations[likest] > LEAST_CORRELATION else None


def _grain(x: Tensor) -> Tensor:
    """Differences between neighbours, since two tiles of one sky have the same values."""
    values = x.detach()[0].flatten()
    stride = values.shape[0] // SAMPLES | 1
    return (values[1::stride] - values[:-1:stride]).float()
