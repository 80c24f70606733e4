"""What programs can rely on in a release: ``python -m tests.release.snapshot NEW_FILE`` records it.

Run it with the released package on the path, and never over an existing file. A folder of the same name gets entries
of the patch cache, and its subfolder ``loader`` a whole cache with the state of the loader that filled it.
"""

import inspect
import itertools
import json
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import monai.transforms as mt
import numpy as np

import monai_fgbg as ours
from monai_fgbg.nnunet import get_dataloaders
from tests.helpers import INDEX_KEYS, KEYS, blobs, dress, warnings_are
from tests.release import loaders, nnunet

METHODS = ("__init__", "__call__", "randomize", "inverse", "set_random_state", "prepare", "load")
METHODS += ("__iter__", "__len__", "set_epoch", "state_dict", "load_state_dict", "summary")
TRAITS = (mt.Randomizable, mt.LazyTrait, mt.MultiSampleTrait, mt.MapTransform, mt.InvertibleTransform, mt.Transform)
SIZE = (6, 7, 12)  # longer than the last axis
CONTROLS = [
    {},
    {"copy": True},
    {"pad_mode": "constant", "pad_value": -3},
    {"pad_mode": "reflect"},
    {"pad_mode": "edge", "keep_center": True},
    {"keep_center": True},
    {"jitter": 0.7},
    {"exact_ratio": True},
    {"uniform": 1.5},
    {"on_empty": "uniform"},
    {"keep_center": True, "jitter": 1, "exact_ratio": True, "uniform": 1, "on_empty": "uniform"},
]
LABEL_CONTROLS = [{"ignore_values": [2]}, {"label_channels": [0]}, {"image_threshold": 0.5}]
REGION_CONTROLS = [
    {"connected": False},
    {"connectivity": 1},
    {"size_power": 0.5, "min_size": 20},
    {"k_largest": 2, "class_weights": {1: 3, 2: 1}},
]
CACHED = {
    "FgBgToIndices": [{}, {"compact": True, "ignore_values": [-1], "label_channels": [0]}],
    "FgBgToIndicesd": [{}, {"compact": True, "image_key": "image", "reference_key": "image", "image_threshold": 1}],
    "ClassesToIndices": [{"num_classes": 3}, {"num_classes": 3, "compact": True, "max_samples_per_class": 5}],
    "ClassesToIndicesd": [{"num_classes": 3}, {"num_classes": 3, "compact": True, "image_key": "image"}],
    "RegionsToIndices": [{}, {"connected": False}],
    "RegionsToIndicesd": [{}, {"connectivity": 1, "image_key": "image"}],
    "PatchContentToIndices": [{"spatial_size": 2}],
    "PatchContentToIndicesd": [{"spatial_size": (2, 2, 2), "min_fg_fraction": 0.5}],
    "RegionTable": [{"connected": True}],
    "RegionTabled": [{"image_key": "image"}],
    "ToVolume": [{}, {"channel_dim": 0, "dtype": np.float16}],
    "ToVolumed": [{}, {"axes": "CZYX"}],
}


def case(blank=False):
    return {key: dress(array * (not blank), "meta") for key, array in zip(KEYS, blobs((17, 14, 10)))}


def parameters(function):
    return [f"{p.name} {p.kind.name} {p.default!r}" for p in inspect.signature(function).parameters.values()]


def signatures():
    found = {"nnunet.get_dataloaders": parameters(get_dataloaders)}
    for name in ours.__all__:
        public = getattr(ours, name)
        if not inspect.isclass(public):
            found[name] = parameters(public)
        elif public.__name__ == name:
            own = [method for method in METHODS if inspect.isfunction(getattr(public, method, None))]
            found |= {f"{name}.{method}": parameters(getattr(public, method)) for method in own}
    return found


def croppers(form):
    """Each cropper with the controls that it takes, as a function of those options."""
    keys = (KEYS, "label") if form == "d" else ()
    label = CONTROLS + LABEL_CONTROLS
    common = {"spatial_size": SIZE, "num_samples": 12}
    by_label = common | {"allow_smaller": True} | ({"image_key": "image"} if keys else {})
    return [
        (f"RandCropByPosNegLabel{form}", keys, by_label | {"pos": 2}, label),
        (f"RandCropByLabelClasses{form}", keys, by_label | {"num_classes": 3, "ratios": [1, 2, 3]}, label),
        (f"RandCropByRegions{form}", keys, by_label, label + REGION_CONTROLS),
        (f"RandWeightedCrop{form}", keys, common, CONTROLS),
    ]


def members():
    instances = [getattr(ours, name)(*keys, **base) for form in ("", "d") for name, keys, base, _ in croppers(form)]
    instances += [cached_step(name, options[0]) for name, options in CACHED.items()]
    instances += [ours.CropByROI(), ours.CropByROId(KEYS, roi_key="boxes"), ours.Volume(case()["image"])]
    instances += ours.RegionsToIndices()(case()["label"])
    instances += [loaders.loader(), fast := loaders.accelerated("a pad"), fast.report, fast.report.lines[0]]
    inherited = set(dir(mt.Compose()))
    return {
        type(each).__name__: sorted({name for name in dir(each) if name[0] != "_"} - inherited)
        + [trait.__name__ for trait in TRAITS if isinstance(each, trait)]
        for each in instances
    }


def checksum(patches, random=None):
    """Of the values, places, notes and trace of `patches`, and of the state that the draw left."""
    described = [] if random is None else [random.randint(10**9)]
    for patch in patches:
        notes = [np.asarray(patch.meta.get(name, 0)).tolist() for name in ("crop_center", "region", "patch_index")]
        record = patch.applied_operations[-1]
        margins = {str(key): sides for key, sides in record["extra_info"]["extra_info"].items()}
        described += [patch.tolist(), (patch.affine + 0).tolist(), notes, record["class"], margins]
    return zlib.crc32(json.dumps(described).encode())


def seeded_results():
    found = {}
    for form in ("", "d"):
        for name, keys, base, controls in croppers(form):
            for options, count in itertools.product(controls, (3, 12)):  # few and many draws take other paths
                crop = getattr(ours, name)(*keys, **base | options | {"num_samples": count}).set_random_state(1)
                source = case(blank=len(options) == 1 and "on_empty" in options)
                if form:
                    patches = [sample[key] for sample in crop(source) for key in KEYS]
                else:
                    patches = crop(source["image"], source["label"])
                found[f"{name} {count} {options}"] = checksum(patches, getattr(crop, "cropper", crop).R)
    for indexer in (ours.PatchContentToIndicesd("label", 4, 0.8, 0.3), ours.FgBgToIndicesd("label", compact=True)):
        crop = ours.RandCropByPosNegLabeld(KEYS, "label", 4, num_samples=12, **INDEX_KEYS).set_random_state(1)
        found[type(indexer).__name__] = checksum([sample["image"] for sample in crop(indexer(case()))])
    inside, outside = [[1, 2, 3, 5, 6, 7], [0, 0, 0, 4, 4, 4]], [[-2, 2, 3, 5, 6, 17]]
    for boxes, options in [(inside, {}), (inside, {"per_channel": True}), *((outside, c) for c in CONTROLS[2:4])]:
        samples = ours.CropByROId(KEYS, boxes, **options)(case())
        found[f"CropByROId {options}"] = checksum([sample["image"] for sample in samples])
    return found


def cached_step(name, options):
    return getattr(ours, name)(*(["label"] if name.endswith("d") else []), **options)


def entry_name(item, steps, **options):
    with tempfile.TemporaryDirectory() as folder:
        ours.PatchCacheDataset([item], steps, folder, **options)[0]
        (entry,) = Path(folder).glob("*.fgbg")
        return entry.stem


def cache_keys():
    found = {}
    for name, settings in CACHED.items():
        for options in settings:
            item = case() if name.endswith("d") else case()["label"]
            found[f"{name} {options}"] = entry_name(item, [cached_step(name, options)])
    indexer = ours.FgBgToIndicesd("label")
    found["blosc2"] = entry_name(case(), [indexer], compression="blosc2")
    found["nested"] = entry_name(case(), [mt.Compose([indexer]), ours.ToVolumed(KEYS)])
    found["item"] = entry_name({"a": [1, 2.5, None], "b": {"c": Path("x"), 4: np.arange(3)}, "d": b"x"}, [])
    return found


def chain_cache_keys():
    return {name: entry_name(loaders.cases(1)[0], loaders.accelerated(name)) for name in loaders.CHAINS}


def store_entries(folder):
    """Those that hold a view which the crop is to carry out."""
    folder.mkdir()
    for name in loaders.DEFERRING:
        with tempfile.TemporaryDirectory() as cache:
            loaders.deferring_dataset(name, cache).prepare(progress=False)
            shutil.copy(next(Path(cache).glob("*.fgbg")), folder)


def store_loader(folder):
    state = loaders.cached_loader_state(folder)
    (folder / "state.json").write_text(json.dumps(state) + "\n")
    shutil.rmtree(folder / "work")


def snapshot():
    parts = [signatures, members, seeded_results, cache_keys, chain_cache_keys]
    parts += [loaders.chain_results, loaders.loader_state, nnunet.nnunet_batches_on_new_data]
    with warnings_are("ignore"):
        return {part.__name__.removesuffix("_on_new_data"): part() for part in parts}


if __name__ == "__main__":
    with open(sys.argv[1], "x") as file:
        print(json.dumps(snapshot(), indent=1), file=file)
    store_entries(Path(sys.argv[1]).absolute().with_suffix(""))
    store_loader(Path(sys.argv[1]).absolute().with_suffix("") / "loader")
