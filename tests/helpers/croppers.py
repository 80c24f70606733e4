"""Croppers and inputs that several test modules use."""

import numpy as np
from hypothesis import strategies as st

import monai_fgbg as ours
from tests.helpers import KEYS, blobs, dress, small_case

MASK_KEYS = {"fg_indices_key": "mask_fg_indices", "bg_indices_key": "mask_bg_indices"}


INDEXER = ours.FgBgToIndicesd("mask", compact=True, reference_key="image")


def enlarged(mask, shape):
    cells = [(2 * np.arange(fine) + 1) * coarse // (2 * fine) for coarse, fine in zip(mask.shape[1:], shape)]
    return mask[0][np.ix_(*cells)][None]


modes = st.sampled_from(["eager", "lazy", "untracked"])


def make_case(shape, seed, backend, layout):
    image, label = blobs(shape, seed)
    image = np.concatenate([image, image * 2])
    size = [int(np.random.default_rng([seed, axis]).integers(-1, length + 3)) for axis, length in enumerate(shape)]
    case = {"image": dress(image, backend, layout), "label": dress(label, backend, layout)}
    return case | {"name": "a", "extra": {"list": [np.arange(3)]}}, size


def pos_neg(size=8, **options):
    return ours.RandCropByPosNegLabeld(KEYS, "label", size, neg=0, num_samples=16, **options).set_random_state(0)


def by_class(size=8, **options):
    return ours.RandCropByLabelClassesd(KEYS, "label", size, [0, 1], 2, 16, **options).set_random_state(0)


def by_region(size=8, **options):
    return ours.RandCropByRegionsd(KEYS, "label", size, neg=0, num_samples=16, **options).set_random_state(0)


def weighted(size=8, **options):
    return ours.RandWeightedCropd(KEYS, "label", size, 16, **options).set_random_state(0)


CLASS_KEY = {"indices_key": "label_cls_indices"}


def named_case():
    case = small_case()
    case["label"].meta["filename_or_obj"] = "case7.nii"
    return case
