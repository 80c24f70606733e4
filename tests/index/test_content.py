import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import monai_fgbg as ours
from tests.helpers import INDEX_KEYS, KEYS, backends, dress, layouts, seeds, shapes, small_case, warnings_are

fractions = st.sampled_from([0.0, 0.1, 0.25, 1 / 3, 0.5, 1.0])


@given(shapes(max_rank=3, longest=12), st.none() | fractions, fractions, backends, layouts, st.booleans(), seeds)
def test_equals_brute_force(any_block_size, shape, least, most, backend, layout, masked, seed):
    random = np.random.default_rng(seed)
    label = (random.random((1, *shape)) < random.random() ** 2) - (random.random((1, *shape)) < 0.05) * 2
    image = random.normal(size=label.shape) if masked else None
    size = [int(random.integers(1, length + 2)) for length in shape]
    window = np.minimum(size, shape)
    share = sliding_window_view(label[0] == 1, window).mean(axis=tuple(range(-len(shape), 0)))
    allowed = (label[0] >= 0) & (image[0] > 0 if masked else True)

    def flat_centers(chosen):
        return np.ravel_multi_index((np.argwhere(chosen) + window // 2).T, shape)

    indexer = ours.PatchContentToIndices(size, least, most, ignore_values=[-1, -2])
    with warnings_are("ignore"):
        positives, negatives = indexer(dress(label, backend, layout), image)
    np.testing.assert_array_equal(np.asarray(positives), flat_centers(share > 0 if least is None else share >= least))
    clean = flat_centers(share <= most)
    np.testing.assert_array_equal(np.asarray(negatives), clean[allowed.ravel()[clean]])


@pytest.mark.parametrize("size", [(8, 8), (7, 5)])
@pytest.mark.parametrize("keep_center", [False, True])
def test_cropped_patches_hold_what_was_asked(size, keep_center):
    case = ours.PatchContentToIndicesd("label", size, min_fg_fraction=0.1)(small_case())

    def shares(**weights):
        crop = ours.RandCropByPosNegLabeld(
            KEYS, "label", size, num_samples=400, keep_center=keep_center, **weights, **INDEX_KEYS
        )
        return [float(sample["label"].as_tensor().mean()) for sample in crop.set_random_state(0)(case)]

    assert min(shares(neg=0)) >= 0.1
    assert max(shares(pos=0)) == 0


def test_another_size_or_jitter_is_refused():
    case = ours.PatchContentToIndicesd("label", 8)(small_case())
    with pytest.raises(ValueError, match=r"\(8, 8\).*\(9, 9\)"):
        ours.RandCropByPosNegLabeld(KEYS, "label", 9, **INDEX_KEYS)(case)
    with pytest.raises(ValueError, match="jitter"):
        ours.RandCropByPosNegLabeld(KEYS, "label", 8, jitter=0.5, **INDEX_KEYS)(case)


def test_warnings_give_the_best_fraction():
    with pytest.warns(UserWarning, match="min_fg_fraction=0.5.*best fraction is 0.140625"):
        ours.PatchContentToIndicesd("label", 8, 0.5)(small_case())
    with pytest.warns(UserWarning, match="max_fg_fraction=0; the best fraction is 0.01"):
        ours.PatchContentToIndicesd("label", 30)(small_case())
