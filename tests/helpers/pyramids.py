"""OME-Zarr stores and their metadata."""

import numpy as np
import zarr

import monai_fgbg as ours
from tests.helpers.files import ZARR_FORMATS, write_zarr

COLORS = np.arange(3 * 6 * 8, dtype=np.uint8).reshape(3, 6, 8)


CYX = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space", "unit": "micrometer"} for name in "yx")]


def scale(*values):
    return {"type": "scale", "scale": list(values)}


def pyramid(axes, *steps, **more):
    return {
        "multiscales": [{"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": list(steps)}], **more}]
    }


def version_6():
    steps = [scale(1, 2, 3), {"type": "translation", "translation": [0, 4, 5]}]
    level = {"type": "sequence", "transformations": steps, "input": {"path": "0"}, "output": {"name": "own"}}
    image = {
        "coordinateSystems": [{"name": "sheared", "axes": CYX[1:]}, {"name": "own", "axes": CYX}],
        "datasets": [{"path": "0", "coordinateTransformations": [level]}],
        "coordinateTransformations": [{"type": "affine", "input": {"name": "own"}, "output": {"name": "sheared"}}],
    }
    return {"ome": {"version": "0.6", "multiscales": [image]}}


def volume(folder, attributes, array=COLORS, **options):
    zarr.open_group(str(folder), mode="w", **{"zarr_format": 2} if 3 in ZARR_FORMATS else {}).attrs.update(attributes)
    write_zarr(folder / "0", array, 2)
    return ours.Volume(folder, **options)
