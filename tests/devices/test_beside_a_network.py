"""A loader leaves the GPU to the network, is safe beside its streams, and goes on where its own GPU code fails."""

import gc
from dataclasses import dataclass
from types import SimpleNamespace

import monai.transforms as mt
import pytest
import torch

import monai_fgbg as ours
from monai_fgbg.kernels.backends.triton import launch_table, queue
from monai_fgbg.loader import gpu
from tests.helpers import (
    CASES,
    IS_SIMULATED,
    KEYS,
    found_problems,
    heavy_chain,
    images,
    loader,
    needs_cuda,
    one_warning,
    start_measuring,
    warnings_are,
)

pytestmark = needs_cuda
simulated = pytest.mark.skipif(not IS_SIMULATED, reason="a real device rounds up memory, and may win any race")


@simulated
@pytest.mark.parametrize("gpu_memory", [0, 1e6])
def test_a_loader_reserves_five_batches_and_the_intermediate_results_of_three(gpu_memory):
    steps = [mt.RandSpatialCropd(KEYS, 8), mt.RandGaussianSmoothd("image", (1, 1), (1, 1), (1, 1), prob=1)]

    def reserved(threads, epochs, length):
        own = loader(CASES[:1], steps, 1, device="cuda", gpu_memory=gpu_memory, num_threads=threads, steps=length)
        own._batches.runs_users_code = epochs == 1  # so that it makes nothing for a next epoch
        before = start_measuring()
        for _ in range(epochs):
            for batch in own:  # the host never waits for the GPU, so it may be any number of steps ahead
                batch["image"].as_tensor().mul_(2)
        return torch.cuda.max_memory_reserved() - before

    batch, with_intermediates = 2 * 8**3 * 4, reserved(1, 1, 1) + 64  # uploads are aligned, so their sizes vary
    assert 2 * batch < reserved(8, 3, 14) <= 5 * batch + 3 * (with_intermediates - batch)


def test_all_loaders_share_a_tenth_of_the_device_by_default(monkeypatch, caplog):
    gc.collect()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10 * 10 * 12_600,) * 2)  # a case has 12,600 bytes
    first, second = (loader(device="cuda") for _ in range(2))
    assert "The volumes of 7 are" in first.summary() and "The volumes of 3 are" in second.summary()
    said = [line for line in caplog.messages if "gpu_memory=0" in line]
    assert len(said) == 2 and "3 of 7 cases on cuda:0" in said[1]
    del first
    gc.collect()
    assert "The volumes of 7 are" in loader(device="cuda").summary()


@dataclass(frozen=True, slots=True)
class Pair:
    image: torch.Tensor
    count: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda image: Pair(image, torch.ones(1)), lambda batch: batch.image + batch.count),
        (lambda image: SimpleNamespace(inner={"images": {image}}), lambda batch: next(iter(batch.inner["images"]))),
        (lambda image: lambda: image, lambda batch: batch()),
    ],
)
def test_a_batch_is_safe_in_any_object(pack, unpack):
    def totals(**options):
        own = loader(CASES[:5], collate_fn=lambda cases: pack(cases[0][0]["image"].as_tensor() + 1), **options)
        with torch.cuda.stream(torch.cuda.Stream()):
            return torch.stack([unpack(batch).sum() for batch in own]).tolist()

    assert totals(device="cuda") == pytest.approx(totals(), 1e-4)


class Adding(mt.Transform):
    def __init__(self):
        self.amount = torch.full((1,), 2.0, device="cuda")

    def __call__(self, sample):
        return sample | {"image": sample["image"] * 0 + self.amount}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("is_copied", [True, False])
def test_a_tensor_that_a_step_holds_is_read_after_it_is_written(threads, is_copied):
    step = Adding()
    steps = [mt.RandSpatialCropd(KEYS, 4), step if is_copied else lambda sample: step(sample)]
    own = loader(CASES[:3], steps, device="cuda", num_threads=threads)
    for expected in (2, 3):
        assert {batch["image"].max().item() for batch in own} == {expected}
        step.amount += 1
    torch.cuda.synchronize()


def break_a_kernel(monkeypatch):
    """After it has passed its own check."""
    from monai_fgbg.kernels.backends.triton import launcher

    launch = launcher.launch
    monkeypatch.setattr(launcher, "launch", lambda variant, *rest: launch(variant._replace(linear=False), *rest))


def break_a_transfer(monkeypatch):
    upload = launch_table.uploaded
    monkeypatch.setattr(launch_table, "uploaded", lambda arrays, to: upload([x * (x.ndim < 4) for x in arrays], to))


def break_a_wait(monkeypatch):
    def without_its_event(worker, made, hand_over=gpu.GpuWorker.hand_over):
        return hand_over(worker, made._replace(ready=made.ready and torch.cuda.Event()))

    monkeypatch.setattr(gpu.GpuWorker, "hand_over", without_its_event)


def break_the_launch(monkeypatch):
    monkeypatch.setattr(queue, "launch", lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("damage", "gpu_memory", "phrase"),
    [
        (break_a_kernel, None, "other values"),
        (break_a_transfer, 0, "other values"),
        pytest.param(break_a_wait, None, "other values", marks=simulated),
        (break_the_launch, None, "ZeroDivisionError"),
    ],
)
def test_training_goes_on_with_right_batches_on_a_broken_gpu(damage, gpu_memory, phrase, monkeypatch):
    def make(**options):
        return loader(CASES[:3], heavy_chain(1)[:2], num_threads=2, **options)

    make(device="cuda", gpu_memory=gpu_memory)
    damage(monkeypatch)
    with one_warning("makes its batches on the host", phrase, "report"):
        own = make(device="cuda", gpu_memory=gpu_memory)
    if damage is break_a_wait:
        assert "used before it is written" in found_problems()
    found, expected = [*own, *own], make()
    assert all(batch[key].is_cuda for batch in found for key in KEYS)
    assert images(found) == images([*expected, *expected]) and "on the host and sends" in own.summary()


def test_gpu_code_that_raises_later_is_given_up_too(monkeypatch):
    own = loader(device="cuda", num_threads=2)
    break_the_launch(monkeypatch)
    with one_warning("makes its batches on the host", "ZeroDivisionError"):
        assert images(own) == images(loader())


def test_a_step_that_draws_anew_raises_no_false_alarm():
    steps = [mt.RandLambdad("image", lambda x: x + torch.rand(()).item()), mt.RandSpatialCropd(KEYS, 4)]
    with warnings_are("ignore"):
        assert "and sends" not in loader(CASES[:1], steps, device="cuda").summary()


def test_the_summary_advises_fast_noise():
    steps = [mt.RandSpatialCropd(KEYS, 4), mt.RandGaussianNoised("image")]
    for fast in (False, True):
        own = loader(CASES[:1], ours.accelerate(steps, fast_noise=fast), device="cuda")
        assert ("sends its noise" in own.summary()) != fast
