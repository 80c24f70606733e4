"""Seeded results, saved states and cache entries of whole chains, for the snapshot of a release."""

import monai.transforms as mt
import numpy as np
from monai.data import Dataset

import monai_fgbg as ours
from tests.helpers import INDEX_KEYS, KEYS, blobs, dress

MODES = {"mode": ("bilinear", "nearest")}


class Wobble(mt.RandomizableTransform):
    def __call__(self, sample):
        return {**sample, "image": sample["image"] + self.R.rand()}


class OwnSeed(Wobble):
    def set_random_state(self, seed=None, state=None):
        self.R = np.random.RandomState(seed)
        return self


def cases(count=5):
    shapes = [(15, 14, 12 + seed % 2) for seed in range(count)]
    return [
        dict(zip(KEYS, (dress(array, "meta") for array in blobs(shape, seed))), id=seed)
        for seed, shape in enumerate(shapes)
    ]


def pos_neg(**options):
    return mt.RandCropByPosNegLabeld(KEYS, "label", 8, num_samples=2, **options)


def flips():
    return [mt.RandFlipd(KEYS, 0.5, 0), mt.RandRotate90d(KEYS, 0.5), mt.RandAxisFlipd(KEYS, 0.5)]


def tones():
    return [mt.RandScaleIntensityd("image", 0.3, prob=0.5), mt.RandShiftIntensityd("image", 0.3, prob=0.5)]


def warps():
    return [
        mt.RandAffined(KEYS, None, 0.5, [0.3] * 3, None, [1.3] * 3, [0.2] * 3, **MODES),
        mt.RandRotated(KEYS, 0.3, 0.2, prob=0.5, **MODES),
        mt.RandZoomd(KEYS, 0.5, 1.1, 1.4, mode=("trilinear", "nearest")),
    ]


def filters():
    noise, smooth = mt.RandGaussianNoised("image", 0.5), mt.RandGaussianSmoothd("image", prob=0.5)
    return [noise, smooth, mt.NormalizeIntensityd("image", nonzero=True)]


def others():
    return [
        mt.RandAdjustContrastd("image", 0.5, retain_stats=True),
        mt.RandScaleIntensityFixedMeand("image", 0.3, prob=0.5),
        mt.RandStdShiftIntensityd("image", 0.3, prob=0.5),
        mt.RandHistogramShiftd("image", prob=0.5),
        mt.RandBiasFieldd("image", prob=0.5),
        mt.RandGaussianSharpend("image", prob=0.5, alpha=(1, 2)),
        mt.RandCoarseDropoutd("image", 2, 3, prob=0.5),
    ]


def on_volumes():
    window = mt.ScaleIntensityRanged("image", -1, 1, 0, 1, clip=True)
    return [ours.ToVolumed(KEYS), mt.Spacingd(KEYS, (1.7, 1.3, 2.6), **MODES), window, mt.SpatialPadd(KEYS, 15)]


CHAINS = {
    "moves and tones": lambda: [pos_neg(), *flips(), *tones()],
    "a pad": lambda: [mt.SpatialPadd(KEYS, 17), pos_neg(image_key="image"), *flips()],
    "given indices": lambda: [mt.FgBgToIndicesd("label"), pos_neg(**INDEX_KEYS), *tones()],
    "classes": lambda: [mt.RandCropByLabelClassesd(KEYS, "label", 8, [1, 2, 3], 3, 3), *flips()],
    "regions": lambda: [ours.RandCropByRegionsd(KEYS, "label", 8, num_samples=2, keep_center=True), *flips()],
    "weights": lambda: [mt.RandWeightedCropd(KEYS, "label", (8, 8, 8), 2), *tones()],
    "two crops": lambda: [mt.RandSpatialCropSamplesd(KEYS, 10, 2), *tones(), mt.RandSpatialCropd(KEYS, 8), *flips()],
    "filters": lambda: [pos_neg(), *flips(), *filters(), *tones(), *flips()],
    "warps": lambda: [pos_neg(), *tones(), *warps(), *flips(), *tones()],
    "other intensities": lambda: [pos_neg(), *flips(), *others(), *tones()],
    "users' steps": lambda: [pos_neg(), Wobble(), *flips(), OwnSeed(), *tones()],
    "containers": lambda: [pos_neg(), mt.OneOf(flips()), mt.SomeOf(tones()), mt.RandomOrder(flips()), *tones()],
    "a choice of croppers": lambda: [mt.OneOf([pos_neg(), pos_neg(neg=0)]), *flips()],
    "random before the crop": lambda: [*tones(), flips()[0], warps()[0], pos_neg(), *flips()],
    "a key outside the crop": lambda: [
        mt.CopyItemsd("id", names="number"),
        pos_neg(),
        mt.CopyItemsd("image", names="view"),
        mt.RandFlipd("view", 0.5),
        *tones(),
        mt.DeleteItemsd("view"),
        mt.CastToTyped("label", np.uint8),
        *flips(),
    ],
    "lazy": lambda: mt.Compose([pos_neg(), *flips(), *tones(), *flips()], lazy=True),
    "once: warps": lambda: [pos_neg(), *warps(), *flips(), filters()[0], *tones(), warps()[1]],
    "once: before the crop": lambda: [flips()[0], *warps()[:2], pos_neg(), *tones()],
    "once: on volumes": lambda: [*on_volumes(), pos_neg(image_key="image"), *flips()],
}
DEFERRING = ["a pad", "once: on volumes"]


def accelerated(name):
    return ours.accelerate(CHAINS[name](), resample_once=name.startswith("once"))


def loader(name="moves and tones", **options):
    return ours.PatchLoader(cases(), accelerated(name), 2, **{"seed": 3, "progress": False} | options)


def projections(samples):
    """A number for each key of each sample or batch, which moves with any voxel but hardly with rounding."""
    arrays = [np.asarray(sample[key], np.float64).ravel() for sample in samples for key in KEYS]
    return [round(float(array @ np.random.RandomState(0).rand(array.size)), 4) for array in arrays]


def chain_results():
    return {name: projections(accelerated(name).set_random_state(5)(cases(1)[0])) for name in CHAINS}


def loader_state():
    """A state from inside the second epoch."""
    own = loader(steps=4)
    list(own)
    next(iter(own))
    return {"state": own.state_dict()}


def deferring_dataset(name, folder):
    return ours.PatchCacheDataset(cases(1), accelerated(name).set_random_state(5), folder)


def doubled(image):
    return 2 * image


def cached_loader(folder, **options):
    """A loader of a dataset, whose patch cache in `folder` holds the result of a user's own step."""
    chain = mt.Compose([mt.Lambdad("image", doubled), mt.Flipd(KEYS, 0), pos_neg(), *flips()])
    return ours.PatchLoader(
        Dataset(cases(3), chain), batch_size=2, shuffle=True, cache_dir=folder, progress=False, **options
    )


def cached_loader_state(folder):
    """Fill the patch cache in `folder`. Return a state from inside the first epoch, and the cases that followed it."""
    own = cached_loader(folder, seed=3)
    batches = iter(own)
    next(batches)
    return {"state": own.state_dict(), "then": [batch["id"].tolist() for batch in (*batches, *own)]}
