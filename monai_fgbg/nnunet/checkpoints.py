"""Keeping a training from destroying the checkpoints of another."""

from __future__ import annotations

from pathlib import Path
from typing import Any

_FINAL, _BEST, _LATEST = (f"checkpoint_{name}.pth" for name in ("final", "best", "latest"))


def _existing(folder: Path) -> list[str]:
    return [name for name in (_FINAL, _BEST, _LATEST) if (folder / name).is_file()]


def require_no_loss(folder: Path, continues: bool, saves: bool) -> None:
    """Raise a ValueError if a training in `folder` would destroy a checkpoint that it does not go on from."""
    found = _existing(folder)
    if not saves:
        if _LATEST in found:
            raise ValueError(
                f"This training saves no checkpoints, but nnU-Net would delete {folder / _LATEST} at its end. Move "
                "that file, or pass --overwrite."
            )
    elif found and not continues:
        raise ValueError(
            f"A new training would overwrite {' and '.join(found)} in {folder}. Pass --c to continue, --val to only "
            "validate, or --overwrite to start again."
        )
    elif {_FINAL, _LATEST} <= set(found) and (folder / _LATEST).stat().st_mtime > (folder / _FINAL).stat().st_mtime:
        raise ValueError(
            f"nnU-Net would continue from {_FINAL} in {folder}, and destroy the newer {_LATEST}. Move the one that "
            "you do not want to continue from, or pass --overwrite."
        )


def replace_at_first_save(trainer: Any) -> None:
    """Have `trainer` delete the checkpoints of an earlier training once it has saved one of its own.

    Otherwise, continuing after an interruption would go on from the earlier final checkpoint.
    """
    folder, save = Path(trainer.output_folder), trainer.save_checkpoint
    earlier = {folder / name for name in _existing(folder)}

    def save_and_delete(filename: str) -> None:
        save(filename)
        if trainer.local_rank == 0 and Path(filename).is_file():
            for path in earlier - {Path(filename)}:
                path.unlink(missing_ok=True)
            earlier.clear()

    trainer.save_checkpoint = save_and_delete
