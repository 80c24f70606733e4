"""The files that ``monai-fgbg sample`` writes."""

from __future__ import annotations

import csv
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd

from .._core.arrays import to_numpy
from .._core.permissions import Readers
from ..index.blocks import map_blocks
from ..index.masks import LabelRule
from ..loader.slices import window_of_draw
from ..volumes.sources import affine_of, grid_of, header_of
from .picture import Overview, Tile, draw_overview, overview_step

TABLE, PICTURE = "centers.csv", "overview.png"
_PATCH = re.compile(r"patch_\d{3,}_(image|label)\.nii\.gz")


def earlier_outputs(folder: Path, overwrite: bool, inputs: Sequence[Path]) -> list[Path]:
    """The files of an earlier run in `folder`, if they may be replaced."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--out {folder} is a file, not a folder.")
    earlier = [path for path in folder.glob("*") if path.name in (TABLE, PICTURE) or _PATCH.fullmatch(path.name)]
    if earlier and not overwrite:
        raise ValueError(f"{folder} holds the output of an earlier run. Choose another --out, or add --overwrite.")
    if {path.resolve() for path in inputs} & {path.resolve() for path in earlier}:
        raise ValueError(f"An input is among the files in {folder} that would be replaced. Choose another --out.")
    return earlier


def write_outputs(
    folder: Path,
    earlier: Sequence[Path],
    case: dict[Any, Any],
    samples: Sequence[Any],
    rule: LabelRule,
    title: str,
    readers: Readers,
) -> None:
    """Write the patches of `samples`, their centers and a picture of them into `folder`, replacing `earlier` files."""
    grid = grid_of(case["label"], "label")
    patches = [Tile(*_planes(own, rule), window_of_draw(grid_of(own["label"], "label"), grid)) for own in samples]
    centers = np.array([sample["label"].meta["crop_center"] for sample in samples])
    affine = to_affine_nd(3, affine_of(header_of(case["label"])))
    folder.mkdir(parents=True, exist_ok=True)
    # An earlier run goes only once this one is complete.
    with tempfile.TemporaryDirectory(dir=folder) as name:
        staging = Path(name)
        for number, sample in enumerate(samples):
            for key in case:
                _write_patch(sample[key], staging / f"patch_{number:03d}_{key}.nii.gz")
        _write_table(staging / TABLE, samples, centers, affine, [int((own.classes > 0).sum()) for own in patches])
        try:
            spacing = np.linalg.norm(affine[:3, :3], axis=0).tolist()
            overview = Overview(*_planes(case, rule, step := overview_step(case["label"].shape[1:])), step)
            draw_overview(overview, centers, patches, spacing, title).savefig(staging / PICTURE, dpi=90)
        except ImportError as error:
            print(f"warning: no {PICTURE} was drawn. {error}", file=sys.stderr)
        for path in earlier:
            path.unlink()
        for path in list(staging.iterdir()):
            readers.restrict(path)
            path.replace(folder / path.name)
    extras = " and ".join(name for name in (TABLE, PICTURE) if (folder / name).exists())
    print(f"Wrote {len(samples)} patches of {patches[0].classes.shape} to {folder}, with {extras}.")


def _planes(sample: dict[Any, Any], rule: LabelRule, step: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The first channel of the image, and the classes of the foreground, at every `step`-th voxel of each axis."""
    label = sample["label"]
    shape = tuple(label.shape[1:])

    def thin(start: int, label_block: Any, image_block: Any) -> list[np.ndarray]:
        kept = (slice(None), *(slice(-at % step, None, step) for at in np.unravel_index(start, shape)))
        return [image_block[kept][0].flatten(), _classes(label_block[kept], rule.foreground(label_block[kept], label))]

    parts = zip(*map_blocks(thin, (label, sample.get("image", label))))
    image, classes = (np.concatenate(own).reshape([-(-length // step) for length in shape]) for own in parts)
    return image, classes


def _classes(label: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    """Flat. Foreground counts as 1 unless `label` is a map of at most 255 classes."""
    values = np.where(foreground.ravel(), label[0].ravel() if len(label) == 1 else 1, 0)
    is_class = (values >= 1) & (values <= 255) & (values == values // 1)
    return np.where(is_class, values, foreground.ravel()).astype(np.uint8)


def _write_patch(patch: MetaTensor, path: Path) -> None:
    voxels = to_numpy(patch)
    voxels = voxels.astype(np.uint8) if voxels.dtype == bool else voxels
    # NIfTI has its channels after three spatial axes.
    voxels = voxels[0] if len(voxels) == 1 else np.stack([np.atleast_3d(channel) for channel in voxels], axis=-1)
    nibabel.save(nibabel.Nifti1Image(voxels, to_affine_nd(3, affine_of(patch)), dtype=voxels.dtype), path)


def _write_table(
    path: Path, samples: Sequence[Any], centers: np.ndarray, affine: np.ndarray, foreground: Sequence[int]
) -> None:
    rank = centers.shape[1]
    world = (centers @ affine[:3, :rank].T + affine[:3, 3]).round(4)
    notes = [name for name in ("region", "region_class") if name in samples[0]["label"].meta]
    with open(path, "w", newline="") as file:
        table = csv.writer(file)
        columns = [*(f"center_{axis}" for axis in range(rank)), "world_x", "world_y", "world_z"]
        table.writerow(["patch", *columns, "foreground_voxels", *notes])
        for number, sample in enumerate(samples):
            noted = [sample["label"].meta[name] for name in notes]
            table.writerow([number, *centers[number].tolist(), *world[number].tolist(), foreground[number], *noted])
