"""Cut patches from one scan, and write them with a table of centers and a picture."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from .._core.checks import whole_number
from .._core.permissions import readers_of
from ..arrays.padding import PAD_MODES
from ..transforms.content_indices import PatchContentToIndicesd
from ..transforms.fgbg_indices import FgBgToIndicesd
from ..transforms.pos_neg_crop import RandCropByPosNegLabeld
from ..transforms.region_crop import RandCropByRegionsd
from ..transforms.region_indices import RegionsToIndicesd
from ..volumes.formats.companions import files_behind
from ..volumes.volume import Volume
from .dataset import name_of, short_name
from .flags import add_file_arguments, check_size, file_options
from .grids import grid_mismatch, placed_alike
from .outputs import earlier_outputs, write_outputs
from .phantom import ct_phantom
from .scans import open_files

DEFAULT_SIZE = 64
_OPTIONS_OF = {
    "region": ("size_power", "min_size", "k_largest", "instances"),
    "content": ("min_fg_fraction", "max_fg_fraction"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--image", type=Path, help="the scan; with no files, a generated phantom is used")
    add("--label", type=Path, help="its label; it may be given alone")
    add("--out", type=Path, default=Path("patches"), help="output folder (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace the output of an earlier run")
    add("--size", type=int, nargs="+", help=f"one length, or one per axis (default: {DEFAULT_SIZE}, or what fits)")
    add("--pos", type=float, default=1.0, help="weight of foreground centers (default: 1)")
    add("--neg", type=float, default=1.0, help="weight of background centers (default: 1)")
    add("--num-samples", type=int, default=12, help="number of patches (default: %(default)s)")
    add("--seed", type=int, default=0, help="random seed (default: %(default)s)")
    add("--image-threshold", type=float, help="background centers lie where the image exceeds this (default: anywhere)")
    add("--by", choices=("voxel", "region", "content"), default="voxel", help="how to sample (default: %(default)s)")

    add = parser.add_argument_group("controls").add_argument
    add("--ignore-values", type=float, nargs="+", help="label values that are neither foreground nor background")
    add("--label-channels", type=int, nargs="+", help="the label channels that are foreground")
    add("--pad-mode", choices=PAD_MODES, help="pad patches that reach outside the scan")
    add("--pad-value", type=float, default=0.0, help="constant padding of the image; the label gets 0")
    add("--keep-center", action="store_true", help="pad at borders instead of shifting the patch inward")
    add("--jitter", type=float, default=0.0, help="random offset of the patch, from 0 to 1")
    add("--exact-ratio", action="store_true", help="hold the stated shares exactly")
    add("--uniform", type=float, default=0.0, help="weight of patches placed anywhere")
    add("--on-empty", choices=("raise", "uniform"), default="raise", help="what a blank case does")

    add = parser.add_argument_group("with --by region").add_argument
    add("--size-power", type=float, help="0 treats all regions alike (default), 1 is per voxel")
    add("--min-size", type=int, help="leave out regions of fewer voxels")
    add("--k-largest", type=int, help="keep only so many of the largest regions")
    add("--instances", action="store_const", const=True, help="label values are regions; do not split them")

    add = parser.add_argument_group("with --by content").add_argument
    add("--min-fg-fraction", type=float, help="least foreground in a positive patch (default: any)")
    add("--max-fg-fraction", type=float, help="most foreground in a negative patch (default: 0)")
    add_file_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    whole_number(arguments.seed, "--seed", 0)
    check_size(arguments.size)
    options = _options_of_method(arguments)
    inputs = [path for path in (arguments.image, arguments.label) if path]
    earlier = earlier_outputs(arguments.out, arguments.overwrite, inputs)
    case, title = _load_case(arguments)
    indexer, cropper = _transforms(arguments, options, case)
    indexed = indexer(case)
    samples = cropper.set_random_state(arguments.seed)(indexed)

    size = sum(indexed[key].nbytes for key in cropper._consumed_keys())
    print(f"{title}: shape {tuple(case['label'].shape[1:])}, indices of {size / 1000:,.1f} kB")
    readers = readers_of(files_behind(map(name_of, inputs)), arguments.out)
    write_outputs(arguments.out, earlier, case, samples, indexer.converter._rule, title, readers)
    return 0


def _options_of_method(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {}
    for method, names in _OPTIONS_OF.items():
        for name in names:
            if (value := getattr(arguments, name)) is not None:
                if method != arguments.by:
                    raise ValueError(f"--{name.replace('_', '-')} needs --by {method}.")
                given[name] = value
    return given


def _load_case(arguments: argparse.Namespace) -> tuple[dict[Any, Volume], str]:
    if arguments.label is None:
        if arguments.image is not None:
            raise ValueError("--image needs --label: the label says where the foreground is.")
        print("No files were given, so a generated CT-like phantom is used. Try yours with --image and --label.")
        return dict(zip(("image", "label"), map(Volume, ct_phantom()))), "generated phantom"
    image_options, label_options = file_options(arguments)
    case = {"label": open_files([arguments.label], label_options, [arguments.image] if arguments.image else [])}
    if arguments.image is not None:
        case["image"] = open_files([arguments.image], image_options, [arguments.label])
        if mismatch := grid_mismatch(case["image"], case["label"]):
            raise ValueError(f"{name_of(arguments.image)} and {name_of(arguments.label)} do not match: {mismatch}.")
    elif arguments.image_threshold is not None:
        raise ValueError("--image-threshold needs --image.")
    if case["label"].ndim not in (3, 4):
        raise ValueError(
            f"{name_of(arguments.label)} has the spatial shape {case['label'].shape[1:]}; 2D or 3D is needed."
        )
    return placed_alike(case), short_name(arguments.image or arguments.label)


def _transforms(arguments: argparse.Namespace, options: dict[str, Any], case: dict[Any, Any]) -> tuple[Any, Any]:
    shape = tuple(case["label"].shape[1:])
    size = arguments.size or [min(DEFAULT_SIZE, length) for length in shape]
    size = size * len(shape) if len(size) == 1 else size
    if len(size) != len(shape):
        raise ValueError(f"--size needs 1 or {len(shape)} numbers for a scan of shape {shape}, got {size}.")
    if not (arguments.pad_mode or arguments.keep_center) and any(patch > length for patch, length in zip(size, shape)):
        raise ValueError(f"--size {size} is larger than the scan {shape}. Choose a smaller one, or add --pad-mode.")

    scan = {"ignore_values": arguments.ignore_values, "label_channels": arguments.label_channels}
    if arguments.image_threshold is not None:
        scan |= {"image_key": "image", "image_threshold": arguments.image_threshold}
    names = ("pos", "neg", "num_samples", "pad_mode", "keep_center", "jitter", "exact_ratio", "uniform", "on_empty")
    crop = {name: getattr(arguments, name) for name in names}
    crop |= {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    crop["pad_value"] = [arguments.pad_value if key == "image" else 0 for key in case]

    if arguments.by == "region":
        indexer = RegionsToIndicesd("label", connected=not options.pop("instances", False), **scan)
        return indexer, RandCropByRegionsd(list(case), "label", size, **crop, **options)
    cropper = RandCropByPosNegLabeld(list(case), "label", size, **crop)
    if arguments.by == "content":
        return PatchContentToIndicesd("label", size, **options, **scan), cropper
    return FgBgToIndicesd("label", compact=True, **scan), cropper
