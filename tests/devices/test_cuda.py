import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_fgbg as ours
from benchmarks import gpu
from tests.helpers import (
    INDEX_KEYS,
    IS_SIMULATED,
    KEYS,
    assert_same,
    blobs,
    dress,
    needs_cuda,
    no_synchronization,
)

pytestmark = needs_cuda


def cases():
    on_host = dict(zip(KEYS, (dress(array, "meta") for array in blobs((40, 45, 31)))))
    return on_host, {key: value.cuda() for key, value in on_host.items()}


@pytest.mark.parametrize("compact", [False, True])
def test_indices_equal_monai_and_are_on_the_cpu(compact):
    host, device = cases()
    found = [
        *ours.map_binary_to_indices(device["label"], device["image"], compact=compact),
        *ours.map_classes_to_indices(device["label"], 3, device["image"], compact=compact),
    ]
    expected = [
        *mt.utils.map_binary_to_indices(host["label"], host["image"]),
        *mt.utils.map_classes_to_indices(host["label"], 3, host["image"]),
    ]
    for index, dense in zip(found, expected, strict=True):
        assert compact or index.device.type == "cpu"
        np.testing.assert_array_equal(np.asarray(index), dense)


@pytest.mark.parametrize("connected", [False, True])
def test_region_table(connected):
    options = {"connected": connected, "intensity": ["mean", "min", "max", "std"]}
    expected, found = (ours.region_table(case["label"], case["image"], **options) for case in cases())
    assert [(name, column.dtype) for name, column in found.items()] == [(n, c.dtype) for n, c in expected.items()]
    np.testing.assert_allclose(list(found.values()), list(expected.values()), atol=1e-12)


def test_boxes_arrive_on_the_device():
    case = cases()[0] | {"box": torch.tensor([[5.0, 5, 5, 30, 30, 20]]), "kind": torch.tensor([1])}
    chain = [ours.RandSpatialCropSamplesd(KEYS, 9, 16, box_key="box", box_label_keys="kind"), mt.RandFlipd(KEYS, 0.5)]
    expected, found = (next(iter(ours.PatchLoader([case], chain, device=each, seed=0))) for each in ("cpu", "cuda"))
    assert all(entry.is_cuda for entry in found["box"] + found["kind"])
    assert_same([found["box"], found["kind"]], [expected["box"], expected["kind"]])


@pytest.mark.parametrize(
    "crop",
    [
        ours.RandCropByPosNegLabeld(KEYS, "label", 9, num_samples=16),
        ours.RandCropByLabelClassesd(KEYS, "label", 50, num_classes=3, num_samples=16, pad_mode="reflect"),
        ours.RandCropByRegionsd(KEYS, "label", 9, num_samples=16, keep_center=True),
        ours.RandWeightedCropd(KEYS, "label", 9, 16),
    ],
)
def test_patches_stay_on_the_device(crop):
    expected, found = (crop.set_random_state(0)(case) for case in cases())
    assert found[0]["image"].is_cuda
    assert_same(ours.PatchCollate()(found), md.list_data_collate(expected))


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("as_volume", [False, True])
@pytest.mark.parametrize("options", [{}, {"keep_center": True, "jitter": 1, "pad_mode": ["reflect", "constant"]}])
def test_sampling_with_cached_indices_does_not_synchronize(compact, as_volume, options):
    case = ours.FgBgToIndicesd("label", compact=compact)(cases()[1])
    case = ours.ToVolumed(KEYS)(case) if as_volume else case
    crop = ours.RandCropByPosNegLabeld(KEYS, "label", 16, num_samples=16, **INDEX_KEYS, **options)
    with no_synchronization():
        batch = ours.PatchCollate()([crop(case)])
        with pytest.raises(RuntimeError, match="synchroniz"):  # the detector itself works
            batch["image"].sum().item()


def test_a_pinned_batch_in_flight_is_not_overwritten():
    collate, copies = ours.PatchCollate(pin_memory=True), []
    busy = torch.ones(*[64 if IS_SIMULATED else 4096] * 2, device="cuda")
    for value in range(8):
        batch = collate([torch.full((1, 96, 96, 96), float(value))] * 4)
        assert batch.is_pinned()
        busy = busy @ busy  # holds the copy back until after the batch is let go
        copies.append(batch.to("cuda", non_blocking=True))
        del batch
    assert [copy.unique().tolist() for copy in copies] == [[value] for value in range(8)]


def test_the_patch_cache_returns_patches_to_their_device(tmp_path):
    steps = [mt.ToDeviced(KEYS, "cuda"), ours.RandCropByPosNegLabeld(KEYS, "label", 9)]
    assert ours.PatchCacheDataset([cases()[0]], steps, tmp_path)[0][0]["image"].is_cuda


def test_the_benchmark_runs():
    rows = list(gpu.run(gpu.Sizes((24, 20, 16), (24, 20, 20), patch=6, patches=2, rounds=1)))
    assert len(rows) >= 18 and all(row.ours > 0 and row.theirs > 0 for row in rows)
