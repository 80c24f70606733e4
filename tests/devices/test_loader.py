"""The loader on a GPU, real or simulated, gives the batches of the CPU, which other tests compare with MONAI's."""

import monai.transforms as mt
import numpy as np
import pytest
import torch
from scipy import ndimage

import monai_fgbg as ours
from monai_fgbg.kernels.backends.torch import TORCH
from monai_fgbg.kernels.backends.triton import launch_table, validation
from monai_fgbg.kernels.lowering import TaskBackend
from tests.helpers import (
    CASES,
    KEYS,
    assert_close,
    assert_same,
    examples,
    heavy_chain,
    loader,
    needs_cuda,
    no_synchronization,
    one_warning,
    two_channel_case,
    write_cases,
)

pytestmark = needs_cuda
MODES = ("bilinear", "nearest")


def assert_equal_batches(found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        assert all(mine[key].is_cuda and mine[key].dtype is theirs[key].dtype for key in KEYS)
        np.testing.assert_allclose(mine["image"].cpu(), theirs["image"], 1e-3, 1e-3)
        np.testing.assert_array_equal(mine["label"].cpu(), theirs["label"])


def crop(count=2, size=7):
    return mt.RandCropByPosNegLabeld(KEYS, "label", size, num_samples=count)


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("name", examples(3))
def test_each_op_gives_the_batch_of_the_cpu_without_synchronizing(name, rank):
    case, options = two_channel_case((13, 11, 10)[:rank]), {"steps": 2, "batch_size": 1, "fixed": True}
    steps = [mt.RandSpatialCropd(KEYS, 8), examples(rank)[name](), mt.RandFlipd(KEYS, 0.5, 1)]
    on_gpu = loader([case], steps, device="cuda", gpu_memory=None if rank == 3 else 0, **options)
    assert "run as it is" not in on_gpu.summary()
    with no_synchronization():
        found = list(on_gpu)
    assert_equal_batches(found, loader([case], steps, **options))


@pytest.mark.parametrize("name", ["normalize", "elastic", "retained contrast", "any order", "area zoom"])
def test_an_accelerated_chain_keeps_tensors_on_their_device(name):
    steps = [mt.RandSpatialCropd(KEYS, 8), examples(3)[name]()]
    here, there = (ours.accelerate(steps).set_random_state(0) for _ in range(2))
    case = two_channel_case((13, 11, 10))
    found = there({key: value.cuda() for key, value in case.items()})
    assert all(found[key].is_cuda for key in KEYS)
    assert_close({key: value.cpu() for key, value in found.items()}, here(case), 1e-3)


@pytest.mark.parametrize("place", ["host", "partly", "device", "disk", "disk and device", "the chain's"])
def test_a_batch_is_the_same_wherever_its_cases_live(place, tmp_path):
    budget = {"host": 0, "partly": 14_000, "disk": 0}.get(place)
    options = {"gpu_memory": budget, "cache_dir": tmp_path if "disk" in place else None, "num_threads": 2}
    front = [mt.ToDeviced(KEYS, "cuda")] * (place == "the chain's")
    chain = ours.accelerate([*front, *heavy_chain(1)], fast_noise=True)
    on_gpu = loader(CASES[:3], chain, device="cuda", **options)
    assert_equal_batches(list(on_gpu), loader(CASES[:3], ours.accelerate(heavy_chain(1), fast_noise=True)))
    count = {"host": None, "disk": None, "partly": 1}.get(place, 3)
    assert (f"The volumes of {count} are on cuda:" in on_gpu.summary()) if count else "cuda:" not in on_gpu.summary()


def test_ties_of_a_new_spacing_fall_as_on_the_cpu():
    case = {key: mt.ToTensor(track_meta=True)(CASES[0][key].as_tensor()) for key in KEYS}
    chain = ours.accelerate([mt.Spacingd(KEYS, 0.7, mode=MODES), crop(1, 16)], resample_once=True)
    assert_equal_batches(loader([case], chain, device="cuda"), loader([case], chain))


def test_values_up_to_40000_take_two_bytes():
    case = {"image": torch.arange(40_000.0).reshape(1, 200, 200), "label": torch.ones(1, 200, 200)}
    steps = [mt.RandSpatialCropd(KEYS, (200, 2)), mt.RandFlipd(KEYS, 0.5)]
    on_gpu = loader([case] * 10, steps, device="cuda", steps=1)
    assert "(1.2 MB)" in on_gpu.summary()
    assert_equal_batches(on_gpu, loader([case] * 10, steps, steps=1))


@pytest.mark.parametrize("gpu_memory", [0, None])
@pytest.mark.parametrize(
    "function", [lambda x: ndimage.gaussian_filter(np.asarray(x.as_tensor()), 1), lambda x: x + torch.ones(1, 7, 7, 7)]
)
def test_a_step_that_needs_the_host_runs_there(function, gpu_memory):
    steps = [crop(), mt.RandFlipd(KEYS, 0.5), mt.Lambdad("image", function), mt.RandShiftIntensityd("image", 1, prob=1)]
    on_gpu = loader(CASES[:4], steps, device="cuda", gpu_memory=gpu_memory, num_threads=2)
    with one_warning("Lambdad runs on the host", "write it in torch"):
        found = list(on_gpu)
    assert_equal_batches(found, loader(CASES[:4], steps))
    assert "Lambdad runs on the host" in on_gpu.summary()


def test_a_step_that_fails_anywhere_gives_its_own_error():
    with pytest.raises(RuntimeError, match="Lambdad failed on case .* division by zero"):
        list(loader(CASES, [crop(), mt.Lambdad("image", lambda x: 1 / 0)], device="cuda"))


def test_a_step_in_torch_stays_on_the_device():
    seen = []
    steps = [crop(), mt.Lambdad("image", lambda x: seen.append(x.is_cuda) or x * 2)]
    list(loader(CASES[:2], steps, device="cuda"))
    assert seen and all(seen)


def test_samples_that_are_tuples_arrive():
    steps = [mt.RandSpatialCropd(KEYS, 5), mt.Lambda(lambda sample: (sample["image"], sample["label"]))]
    found, expected = (next(iter(loader(CASES, steps, device=each))) for each in ("cuda", None))
    assert [each.is_cuda for each in found] == [True, True]
    np.testing.assert_array_equal(torch.cat(list(found)).cpu(), torch.cat(list(expected)))


@pytest.mark.parametrize("names", [{}, {"start_coord_key": "first", "end_coord_key": "last"}])
def test_metadata_stays_on_the_host(names, tmp_path):
    loading = mt.LoadImaged(KEYS, ensure_channel_first=True, image_only=False, meta_keys=[None, "about"])
    steps = [loading, mt.CropForegroundd(KEYS, "label", **names), crop()]
    cases = [case | {"age": 3} for case in write_cases(tmp_path, 2)]
    found, expected = (next(iter(loader(cases, steps, device=each))) for each in ("cuda", None))
    assert_same(found, expected)
    assert not found["image_meta_dict"]["affine"].is_cuda and not found["about"]["affine"].is_cuda
    assert [key for key, value in found.items() if torch.is_tensor(value) and value.is_cuda] == [*KEYS, "age"]


def test_a_label_value_without_a_class_is_found_by_the_end_of_the_pass():
    steps = [mt.RandSpatialCropd(KEYS, 8), mt.AsDiscreted("label", to_onehot=2)]
    with pytest.raises(RuntimeError, match="case 0 .* no class for the label value 2"):
        list(loader(CASES[:1], steps, device="cuda"))


@pytest.fixture
def unvalidated(monkeypatch):
    before = dict(validation.verdicts)
    validation.verdicts.clear()
    yield pytest.importorskip("monai_fgbg.kernels.backends.triton.launcher")
    validation.verdicts.clear()
    validation.verdicts.update(before)


def test_one_thread_compiles_and_says_so(unvalidated, monkeypatch, caplog):
    judged, agrees = [], validation._agrees
    monkeypatch.setattr(validation, "_agrees", lambda *given: judged.append(given) or agrees(*given))
    list(loader(CASES, [crop(1)], 1, device="cuda", num_threads=8))
    assert len(judged) == len(set(judged)) == 2
    assert caplog.text.count("is compiling and") == 1


@pytest.mark.parametrize("fault", ["wrong values", "Triton failed with OSError: no compiler"])
def test_torch_stands_in_for_a_kernel_that_fails_and_only_for_that(unvalidated, monkeypatch, fault):
    launch, by_torch, run = unvalidated.launch, set(), TORCH.run

    def broken(variant, table, first, count, voxels):
        if variant.linear and fault != "wrong values":
            raise OSError("no compiler")
        launch(variant._replace(linear=False), table, first, count, voxels)

    def noting(tasks):
        by_torch.update(task.linear for task in tasks if task.out.is_cuda)
        run(tasks)

    monkeypatch.setattr(unvalidated, "launch", broken)
    monkeypatch.setattr(launch_table, "TORCH", TaskBackend(noting))
    with one_warning("with plain torch", fault):
        found = list(loader(CASES[:2], heavy_chain(1)[:2], device="cuda"))
    assert_equal_batches(found, loader(CASES[:2], heavy_chain(1)[:2]))
    assert by_torch == {True}


def test_without_triton_all_runs_in_torch_and_does_not_synchronize(unvalidated, monkeypatch):
    monkeypatch.setattr(unvalidated, "launch", None)
    chain = ours.accelerate([*heavy_chain(1), examples(3)["histogram"](), examples(3)["elastic"]()], fast_noise=True)
    with one_warning("with plain torch"):
        on_gpu = loader(CASES[:2], chain, device="cuda", gpu_memory=0)
    with no_synchronization():
        found = list(on_gpu)
    assert_equal_batches(found, loader(CASES[:2], chain))


@pytest.mark.parametrize("when", ["preparing", "cutting"])
def test_running_out_of_memory_names_the_argument(when):
    def greedy(values):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    steps = [crop(), mt.Lambdad("image", greedy)][:: 1 if when == "cutting" else -1]
    with pytest.raises(torch.cuda.OutOfMemoryError, match="gpu_memory"):
        list(loader(CASES, steps, device="cuda"))
