"""The `dataset` and the `sampler` that trainers expect a loader to have."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from monai.data import Dataset
from monai.transforms import Compose
from torch.utils.data import SequentialSampler

from ..transforms.compose import split
from .prepared import PreparedCases


class PreparedDataset(Dataset):
    """Gives what `chain` makes of each of the `cases`, starting from the prepared one."""

    def __init__(self, cases: Sequence[Any], chain: Compose, prepared: PreparedCases) -> None:
        super().__init__(cases, chain)
        self._open = prepared.open

    def _transform(self, index: int) -> Any:
        sample, _ = self._open(range(len(self))[index], ())
        return split(self.transform)[1](sample)


class EpochSampler(SequentialSampler):
    """The cases of a loader's next pass. Lightning tells the epoch only to a sampler.

    Under `overfit_batches` it would rebuild a loader whose sampler has another base, which works only for torch's own.
    """

    def __init__(self, set_epoch: Callable[[int], None], cases: Callable[[], Iterator[int]], count: int) -> None:
        self.set_epoch, self._cases, self._count = set_epoch, cases, count

    def __iter__(self) -> Iterator[int]:
        return self._cases()

    def __len__(self) -> int:
        return self._count
