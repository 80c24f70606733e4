"""Making one batch of nnU-Net's."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .._core.buffers import BufferPool, own_pool
from .._core.warnings import warn_once
from ..loader.gpu import HOST
from .boxes import Boxes
from .cases import Cases
from .frontend import Chain
from .patches import Patches

Batch = dict[str, Any]
_TRIAL_PATCHES, _TRIAL_LENGTH = 4, 32


@dataclass(frozen=True, eq=False)
class BatchMaker:
    """Makes a batch of nnU-Net's from a seed: it draws cases and boxes, cuts the patches and runs the stages."""

    cases: Cases
    boxes: Boxes
    chain: Chain
    batch_size: int
    rank: int  # the number of spatial axes of a patch
    gpu: torch.device | None
    pool: BufferPool

    def __call__(self, entropy: tuple[int, ...], device: torch.device | None) -> Batch:
        token = own_pool.set(self.pool)
        try:
            with torch.no_grad():
                return self._batch(np.random.default_rng(entropy), device or HOST)
        finally:
            own_pool.reset(token)

    def trial_batch(self, _: object, device: torch.device | None) -> Batch:
        """A few small patches, from the steps up to the first that runs as it is."""
        stages = list(itertools.takewhile(lambda stage: stage.op is not stage.original, self.chain.stages))
        box, patch = (
            tuple(min(length, _TRIAL_LENGTH) for length in own) for own in (self.boxes.size, self.chain.spatial.size)
        )
        chain = self.chain._replace(spatial=replace(self.chain.spatial, size=patch), stages=stages)
        boxes = replace(self.boxes, size=box, patch_size=patch)
        return replace(self, cases=self.cases.unkept(), boxes=boxes, chain=chain, batch_size=_TRIAL_PATCHES)(
            (0,), device
        )

    def _batch(self, random: np.random.Generator, device: torch.device) -> Batch:
        drawn, spatial = random.integers(len(self.cases.names), size=self.batch_size), self.chain.spatial
        opened = {at: self.cases.get(at, device) for at in set(drawn.tolist())}
        cases = [opened[at] for at in drawn.tolist()]
        starts = self.boxes.starts(random, cases, self.boxes.forced(random, len(cases)))
        warps = spatial.draw(random, len(cases))
        paths = spatial.displacements(random, warps[1], device)
        patches = spatial.cut(cases, starts, self.boxes.size, warps, paths, device)
        if self.rank == 2:
            patches = Patches(patches.images[:, :, 0], patches.labels[:, :, 0])
        for stage in self.chain.stages:
            op = stage.op
            if op is not stage.original and (patches.extras or isinstance(patches.labels, list)):
                problem = "a step before it has added a key or made a list of labels. Move it before that step."
                warn_once(op := stage.original, "form", f"{stage.name} runs as it is, because {problem}")
            patches = op(patches, random)
        return {"data": patches.images, "target": patches.labels, "keys": self.cases.names[drawn]}
