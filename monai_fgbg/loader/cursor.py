"""Where a loader stands, and how it follows the epochs that a trainer announces."""

from __future__ import annotations

from dataclasses import dataclass

from .._core.checks import whole_number


@dataclass
class Cursor:
    epoch: int = 0
    position: int = 0  # the batches of this epoch that were handed over
    lead: int = 0  # how far the trainer's count of epochs is ahead of ours
    is_loaded: bool = False  # from a state, with no word from the trainer since
    has_begun: bool = False  # whether a pass over this epoch has
    end: int | None = None  # where the trainer would leave this epoch, if we must stop there for it
    _reentered: tuple[int, int] | None = None  # the first epoch after a state that lay at an end, and that end

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number(epoch, "epoch", 0)
        if epoch != self.epoch or self.has_begun:
            self.epoch, self.position, self.has_begun, self.end = epoch, 0, False, None

    def follow(self, announced: int, length: int) -> None:
        """`set_epoch` by the count of a trainer.

        Resumed at an epoch's end under `max_steps`, Lightning 2.6 enters the finished epoch again, takes at most one
        batch, and counts it as a further epoch. Its next epoch is then the rest of that one.
        """
        self.lead = min(self.lead, whole_number(announced, "epoch", 0))
        epoch = announced - self.lead
        if self.is_loaded:
            self.is_loaded = False
            if epoch == self.epoch + bool(self.position):
                self._reentered = epoch, self.position or length
        elif self._reentered is not None and epoch != self._reentered[0]:
            (first, end), self._reentered = self._reentered, None
            if epoch - 1 == first == self.epoch and self.position < min(2, end):
                self.lead, self.has_begun, self.end = self.lead + 1, False, end
                return
        self.set_epoch(epoch)
