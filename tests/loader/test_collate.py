import monai.data as md
import monai.transforms as mt
import numpy as np
import pytest
import torch

import monai_fgbg as ours
from tests.helpers import KEYS, assert_same, preprocessing, small_case, write_cases


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    files = write_cases(tmp_path_factory.mktemp("cases"), 4, (30, 30, 20))
    extra = {"weight": 0.5, "tags": ["a", 1], "nested": {"array": np.arange(3)}}
    return [mt.Compose(preprocessing())(case) | extra for case in files]


def crop():
    return mt.Compose([ours.RandCropByPosNegLabeld(KEYS, "label", 16, num_samples=4)])


def filled(value, count=4):
    return [{"image": torch.full((1, 64, 64, 4), float(value))} for _ in range(count)]


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("cropper", [crop(), ours.RandWeightedCropd(KEYS, "label", 16, 3)])
def test_equals_list_data_collate(cases, cropper, tracked):
    md.set_track_meta(tracked)
    batch = [cropper(case) for case in cases]
    found, expected = ours.PatchCollate()(batch), md.list_data_collate(batch)
    assert_same(found, expected)
    assert_same(md.decollate_batch(found), md.decollate_batch(expected))


@pytest.mark.parametrize(
    "batch",
    [
        [np.ones((2, 200, 200), np.float32).T, np.zeros((200, 200, 2), np.float32)],
        [torch.ones(300, 300, dtype=torch.uint8), torch.full((300, 300), 0.5)],
        [torch.ones(300, 300, dtype=torch.bool)] * 2,
        [(torch.ones(2), "a"), (torch.zeros(2), "b")],
        [[small_case()["image"]] * 2] * 2,
        [torch.ones(300, 300, requires_grad=True)] * 2,
    ],
)
def test_other_samples(batch):
    assert_same(ours.PatchCollate()(batch), md.list_data_collate(batch))


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        (md.DataLoader, {"num_workers": 2}),
        (md.ThreadDataLoader, {"buffer_size": 2}),
        (md.ThreadDataLoader, {"num_workers": 1, "use_thread_workers": True}),
        (torch.utils.data.DataLoader, {"num_workers": 2}),
        pytest.param(md.DataLoader, {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_in_loaders(cases, loader, options):
    def batches(collate):
        torch.manual_seed(0)
        return list(loader(md.Dataset(cases * 3, crop()), batch_size=2, collate_fn=collate, **options))

    assert_same(batches(ours.PatchCollate()), batches(md.list_data_collate))


def test_dtype_per_key(cases):
    batch = crop()(cases[0])
    found, expected = (
        ours.PatchCollate(dtype={"image": torch.float16, "label": np.uint8})(batch),
        md.list_data_collate(batch),
    )
    assert_same([found[key] for key in KEYS], [expected["image"].half(), expected["label"].byte()])
    with pytest.raises(ValueError, match="'ct'"):
        ours.PatchCollate(dtype={"ct": torch.float16})(batch)


def test_memory_is_reused():
    collate = ours.PatchCollate()
    address = collate(filled(1))["image"].data_ptr()
    decoys = [np.empty(4 * 64 * 64 * 4 * 4 + 64, np.uint8) for _ in range(4)]  # would take it, had it been freed
    assert all(abs(decoy.ctypes.data - address) > 64 for decoy in decoys)
    assert collate(filled(2))["image"].data_ptr() == address


@pytest.mark.parametrize(
    "hold",
    [
        lambda batch: batch,
        lambda batch: batch[1, :, 2:],
        lambda batch: batch.detach().numpy()[0],
        lambda batch: md.decollate_batch(batch)[2],
        lambda batch: md.MetaTensor(batch).as_tensor(),
        lambda batch: np.from_dlpack(batch),
    ],
)
def test_what_is_held_is_never_overwritten(hold):
    collate = ours.PatchCollate()
    held = hold(collate(filled(1))["image"])
    for value in range(2, 6):
        collate(filled(value))
    assert (held == 1).all()


def test_autograd_keeps_its_input():
    collate, weight = ours.PatchCollate(), torch.ones((), requires_grad=True)
    loss = (collate(filled(3))["image"] * weight).mean()
    collate(filled(100))
    loss.backward()
    assert weight.grad == pytest.approx(3)


def test_the_pool_is_bounded():
    collate = ours.PatchCollate(max_buffers=2)
    held = [collate(filled(1, count)) for count in range(1, 20)]
    largest = held[-1]["image"].nbytes + 64
    held.clear()
    assert 0 < sum(buffer.nbytes for buffer in collate._pool._idle) <= 2 * largest


def test_unequal_shapes_point_to_pad_mode():
    with pytest.raises(ValueError, match=r"'image'.*\(1, 8, 8\) and \(1, 7, 8\).*pad_mode"):
        ours.PatchCollate()([{"image": torch.ones(1, 8, 8)}, {"image": torch.ones(1, 7, 8)}])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(300, torch.uint8), (-1, torch.uint8), (np.nan, torch.int16), (7e4, torch.float16), (2.0**31, torch.int32)],
)
def test_a_value_that_does_not_fit_the_dtype(value, dtype):
    collate = ours.PatchCollate(dtype={"label": dtype})
    for label in (torch.tensor([[0.0, value]]), np.array([[0, value]]), value):
        with pytest.raises(ValueError, match=f"'label'.*does not fit {dtype}"):
            collate([{"label": label}])


def test_values_at_the_ends_of_the_dtype_fit():
    assert ours.PatchCollate(dtype=torch.uint8)([torch.tensor([0.0, 255.0])]).tolist() == [[0, 255]]
    assert ours.PatchCollate(dtype=torch.float16)([torch.tensor([np.inf, 65504])]).tolist() == [[np.inf, 65504]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_large_batches_of_a_dtype_that_numpy_lacks(dtype):
    values = torch.arange(8.0).repeat(2, 1, 64, 64, 8).to(dtype)
    batch = ours.PatchCollate()([{"a": own} for own in values])["a"]
    assert batch.dtype is dtype and torch.equal(batch.float(), values.float())
