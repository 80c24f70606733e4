"""What only the simulated device can see: launches, waits, contexts and the order of streams."""

import copy
import gc
import sys

import monai.transforms as mt
import pytest
import torch

import monai_fgbg as ours
from monai_fgbg.kernels import transfers
from monai_fgbg.kernels.backends.triton import queue, validation
from monai_fgbg.loader import gpu, worker
from tests.helpers import CASES, IS_SIMULATED, KEYS, found_problems, heavy_chain, loader, needs_cuda, start_measuring

pytestmark = [needs_cuda, pytest.mark.skipif(not IS_SIMULATED, reason="it looks inside the simulated device")]
device = sys.modules.get("tests.devices.simulated")


def counted(counter, batches):
    list(batches)  # which proves the kernels
    before = counter.copy()
    list(batches)
    return counter - before


def one_batch(steps, cases=CASES[:1], **options):
    return loader(cases, steps, device="cuda", num_threads=1, fixed=True, **options)


@pytest.mark.parametrize("gpu_memory", [0, None])
def test_launches_do_not_grow_with_the_batch(gpu_memory):
    few, many = (counted(device.launches, one_batch(heavy_chain(count), gpu_memory=gpu_memory)) for count in (2, 6))
    assert few == many and few["triton"] < 25


def test_only_the_boxes_are_sent_and_in_their_smallest_dtype():
    case = {"image": torch.arange(40_000.0).reshape(1, 200, 200), "label": torch.ones(1, 200, 200)}
    sent = counted(device.sent, one_batch([mt.RandSpatialCropd(KEYS, 40)], [case], gpu_memory=0))
    assert 3 * 40 * 40 <= sent.total() < 3 * 40 * 40 + 1000  # with the table of the launch


@pytest.mark.parametrize("how", ["current", "named", "cached"])
def test_rank_1_touches_nothing_on_gpu_0(how, tmp_path):
    steps = [mt.ToDeviced(KEYS, "cuda"), *heavy_chain(1)[:2]]
    cache_dir = tmp_path if how == "cached" else None
    if cache_dir:
        ours.PatchCacheDataset(CASES[:2], ours.accelerate(steps), cache_dir).prepare(1, False)  # by rank 0
    device.contexts.clear()
    with torch.cuda.device(1) if how != "named" else torch.no_grad():
        batches = loader(
            CASES[:2], steps, device="cuda:1" if how == "named" else "cuda", num_threads=2, cache_dir=cache_dir
        )
        assert [batch["image"].device.index for batch in batches] == [1]
        assert batches.dataset[0][0]["image"].device.index == 1
    assert device.contexts == {1}
    assert "The volumes of 2 are on cuda:1" in batches.summary()


def test_the_summary_names_the_gpu_that_the_chain_chose():
    batches = loader(CASES[:2], [mt.ToDeviced(KEYS, "cuda:0"), *heavy_chain(1)[:1]], device="cuda:1")
    assert "The volumes of 2 are on cuda:0" in batches.summary()
    assert [batch["image"].device.index for batch in batches] == [1]


def train():
    """Reads batches on a stream of its own, and lets go of them and of the loader while that is still at work."""
    with torch.cuda.stream(torch.cuda.Stream()):
        steps = [mt.ToDeviced(KEYS, "cuda"), mt.Lambdad("image", lambda x: x + 1), mt.RandSpatialCropd(KEYS, 4)]
        batches = loader(CASES[:2], steps, 1, device="cuda")
        totals = [batch["image"].sum() for batch in batches]
    del batches
    gc.collect()
    return totals


@pytest.mark.parametrize(
    ("owner", "name", "problem"),
    [
        (None, None, ""),
        (lambda: torch.cuda, "synchronize", "used before it is written"),
        (lambda: gpu, "keep_for_this_stream", "freed without record_stream"),
        (lambda: worker, "keep_for_this_stream", "freed without record_stream"),
        (lambda: device.Stream, "wait_event", "used before it is written"),
    ],
    ids=["as it is", "after preparing", "the batch", "the cases", "at the hand-over"],
)
def test_no_wait_and_no_record_stream_can_go(owner, name, problem, monkeypatch):
    train()  # proving a kernel waits for the device
    monkeypatch.setattr(gpu.GpuWorker, "check", lambda *_: None)  # and so do these two, which would hide the others
    monkeypatch.setattr(gpu.GpuWorker, "mark", lambda _: device.Event())
    if owner:
        monkeypatch.setattr(owner(), name, lambda *_: None)
    train()
    monkeypatch.undo()
    assert problem in (found := found_problems()) and bool(found) == bool(problem)


def test_a_download_needs_its_wait(monkeypatch):
    ones = torch.ones(3, device="cuda")
    assert transfers.Download(ones).result().tolist() == [1] * 3
    monkeypatch.setattr(device.Event, "synchronize", lambda _: None)
    assert transfers.Download(ones).result().tolist() == [device.WRONG] * 3


@pytest.mark.parametrize("waits", [True, False])
def test_the_numbers_in_a_trace_need_their_wait(waits, monkeypatch):
    fast = ours.accelerate([mt.RandSpatialCropd("image", 4), mt.NormalizeIntensityd("image")])
    with torch.cuda.stream(torch.cuda.Stream()):
        image = fast({"image": torch.full((1, 5, 5), 3.0, device="cuda")})["image"]
    if not image.applied_operations[1:]:
        pytest.skip("this MONAI does not trace the step")
    if not waits:
        monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    assert (image.applied_operations[-1]["extra_info"]["sub"] == [3]) == waits
    assert bool(found_problems()) != waits


def test_the_device_finds_pinned_memory_that_is_used_again():
    staging = torch.zeros(4, pin_memory=True)
    staging.to("cuda", non_blocking=True)
    staging.numpy()[0] = 1
    assert "pinned memory was used again" in found_problems()


def test_the_device_refuses_mixed_devices():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_the_device_finds_a_write_while_another_stream_reads():
    ones = torch.ones(3, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        ones.sum()
    ones.zero_(), ones.record_stream(stream)
    assert "written while another stream reads" in found_problems()


def test_the_device_keeps_freed_memory_for_each_of_32_streams_and_has_a_total(monkeypatch):
    before = start_measuring()
    for _ in range(70):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.empty(1000, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() - before == 32_000
    monkeypatch.setitem(device.settings, "memory", before + 40_000)
    held = torch.empty(30_000, dtype=torch.uint8, device="cuda")  # for which the pools are given up
    with pytest.raises(torch.cuda.OutOfMemoryError):
        held.clone()


def test_a_deep_copy_is_work_on_the_current_stream():
    twin = copy.deepcopy(torch.ones(3, device="cuda"))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert twin.is_cuda and twin.sum().item() == 3 * device.WRONG
    assert "used before it is written" in found_problems()


@pytest.mark.parametrize("warp", [heavy_chain()[1], mt.Rand3DElasticd(KEYS, (1, 2), (5, 9), prob=1, mode="nearest")])
def test_without_triton_the_launches_of_a_warp_do_not_grow_with_the_batch(warp, monkeypatch):
    monkeypatch.setattr(
        queue, "is_validated", lambda variant, own: not variant.path and validation.is_validated(variant, own)
    )
    shift = mt.RandShiftIntensityd("image", 1, prob=1)
    few, many = (counted(device.launches, one_batch([heavy_chain(count)[0], warp, shift])) for count in (2, 5))
    assert few == many and 20 < few.total() < 250
