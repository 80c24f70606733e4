import gc
import json
import multiprocessing
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import monai
import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.utils import TraceKeys
from scipy import stats

import monai_fgbg as ours
from monai_fgbg._core.names import root_cause
from monai_fgbg.kernels.transfers import FetchedOnUse
from monai_fgbg.ops.registry import examples  # noqa: F401
from monai_fgbg.rules.rule import RefusedError

ROOT = Path(__file__).parents[2]
KEYS = ["image", "label"]
INDEX_KEYS = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
AFFINE = np.array([[0, -1.5, 0, 10], [2, 0, 0, -20], [0, 0, 3, 5], [0, 0, 0, 1]], dtype=float)
OLD_MONAI = monai.__version__.startswith("1.5")


def unless_old_monai(reason):
    return pytest.mark.skipif(OLD_MONAI, reason=f"MONAI 1.5 {reason}")


needs_cuda = pytest.mark.cuda
IS_SIMULATED = "tests.devices.simulated" in sys.modules


@contextmanager
def no_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def found_problems():
    """What the simulated device has found since this was last called."""
    device = sys.modules["tests.devices.simulated"]
    for index in range(2):
        device.synchronize(index)
    found = " ".join(device.problems)
    device.problems.clear()
    return found


def start_measuring():
    """The GPU memory that is reserved once all that is idle has been given back. The peak counts from there."""
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_reserved()


seeds = st.integers(0, 2**31)
layouts = st.sampled_from(["c", "fortran", "strided", "channels_last"])
backends = st.sampled_from(["numpy", "torch", "meta"])


def shapes(min_rank=1, max_rank=4, longest=9):
    return st.lists(st.integers(1, longest), min_size=min_rank, max_size=max_rank).map(tuple)


def dress(array, backend="numpy", layout="c"):
    """The same values in another memory layout and container."""
    if layout == "fortran":
        array = np.asfortranarray(array)
    elif layout == "strided":
        array = np.repeat(array, 2, axis=-1)[..., ::2]
    elif layout == "channels_last":
        array = np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 0, -1)), -1, 0)
    if backend == "numpy":
        return array
    tensor = torch.from_numpy(array)
    return MetaTensor(tensor, affine=torch.tensor(AFFINE)) if backend == "meta" else tensor


def small_case(backend="meta", shape=(32, 32)):
    """Each image value is its own flat position plus one, and the foreground is at [4:7, 20:23]."""
    label = np.zeros((1, *shape), np.float32)
    label[0, 4:7, 20:23] = 1
    image = np.arange(1, label.size + 1, dtype=np.float32).reshape(label.shape)
    wrap = {"meta": MetaTensor, "torch": torch.from_numpy, "numpy": np.asarray}[backend]
    return {"image": wrap(image), "label": wrap(label)}


def blobs(shape, seed=0, classes=3):
    """A label of runs, as real ones are, with an image of noise."""
    random = np.random.default_rng(seed)
    coarse = random.integers(0, classes, [-(-length // 4) for length in shape])
    label = coarse[np.ix_(*(np.arange(length) // 4 for length in shape))]
    return random.normal(size=(1, *shape)).astype(np.float32), label[None].astype(np.float32)


def assert_same(ours, theirs, where="result", rounding=0.0):
    """Equal in type, values, metadata and trace, all the way down. Only object ids may differ."""
    ours = list(ours) if isinstance(ours, FetchedOnUse) else ours
    assert type(ours) is type(theirs), where
    if isinstance(ours, dict):
        assert set(ours) == set(theirs), where
        for key in set(ours) - {TraceKeys.ID}:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]", rounding)
    elif isinstance(ours, (list, tuple)):
        assert len(ours) == len(theirs), where
        for position, pair in enumerate(zip(ours, theirs)):
            assert_same(*pair, f"{where}[{position}]", rounding)
    elif isinstance(ours, (np.ndarray, torch.Tensor)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        values = [item.detach().cpu().numpy() if torch.is_tensor(item) else item for item in (ours, theirs)]
        if rounding and values[0].dtype.kind == "f":
            np.testing.assert_allclose(*values, rounding, rounding, err_msg=where)
        elif where.endswith("affine]") or where.endswith("affine']"):
            np.testing.assert_allclose(*values, atol=1e-9, err_msg=where)
        else:
            np.testing.assert_array_equal(*values, err_msg=where)
        if isinstance(ours, MetaTensor):
            # MONAI fills a crop_center tensor with whatever metadata the weight map had.
            names = () if "crop_center" in where else ("meta", "applied_operations", "pending_operations", "is_batch")
            for name in names:
                assert_same(getattr(ours, name), getattr(theirs, name), f"{where}.{name}", rounding)
            if names and not OLD_MONAI:
                assert ours.spatial_ndim == theirs.spatial_ndim, where
    elif rounding and isinstance(ours, (float, np.floating)):
        assert ours == pytest.approx(theirs, rounding, rounding, nan_ok=True), where
    else:
        assert ours == theirs or (ours != ours and theirs != theirs), where


def assert_close(found, expected, rounding=1e-5, ties=0.0):
    """As `assert_same`, up to float rounding. The share `ties` of the voxels may be from another neighbor."""
    for mine, theirs in zip(*(each if isinstance(each, list) else [each] for each in (found, expected)), strict=True):
        assert list(mine) == list(theirs)
        for key in (key for key in mine if ties and torch.is_tensor(mine[key]) and mine[key].ndim > 2):
            assert (mine[key].dtype, mine[key].shape) == (theirs[key].dtype, theirs[key].shape), key
            apart = ~np.isclose(*(np.asarray(each[key].cpu()) for each in (mine, theirs)), rounding, rounding)
            assert apart.mean() <= ties, (key, apart.mean())
            mine[key] = mine[key].clone()
            torch.Tensor.copy_(mine[key].data, theirs[key].data)
    assert_same(found, expected, rounding=rounding)


def two_channel_case(shape, seed=0, backend="meta", label_dtype="f4"):
    image, label = blobs(shape, seed)
    arrays = np.concatenate([image, 1 - image / 2]), label.astype(label_dtype)
    return {key: dress(array, backend) for key, array in zip(KEYS, arrays)}


def unfolded(fast):
    return [
        f"{line.name}: {line.reason}"
        for line in fast.report.lines
        if line.status == "run as it is" and line.name[0] != "("
    ]


def assert_same_place(ours, theirs):
    """Lazy resampling leaves a 3x3 affine on a 2D image, where eager transforms leave 4x4."""
    np.testing.assert_allclose(*(to_affine_nd(3, each.affine) for each in (ours, theirs)), atol=1e-9)


def assert_same_state(ours, theirs):
    np.testing.assert_equal(ours.get_state(), theirs.get_state())


def assert_distributed(counts, shares):
    """The seeds are fixed, so this cannot flake; a wrong distribution gives p-values near zero."""
    counts, shares = np.asarray(counts, float).ravel(), np.asarray(shares, float).ravel()
    assert not counts[shares == 0].any()
    expected = shares[shares > 0] / shares.sum() * counts.sum()
    assert stats.chisquare(counts[shares > 0], expected).pvalue > 1e-3


def centers_of(cropper, label, seed=0, **inputs):
    cropper.set_random_state(seed).randomize(label, **inputs)
    return np.array([np.asarray(center) for center in cropper.centers], dtype=np.int64)


@contextmanager
def warnings_are(action):
    with warnings.catch_warnings():
        warnings.simplefilter(action, UserWarning)
        warnings.filterwarnings(
            "ignore", "Using a non-tuple sequence", module="monai|torch"
        )  # MONAI 1.5 on a new torch
        yield


@contextmanager
def raises_inside_compose(kind, match):
    with pytest.raises(Exception) as caught:
        yield
    error = caught.value
    while not isinstance(error, kind) or "applying transform" in str(error):
        error = error.__cause__
        assert error is not None, caught.value
    assert match in str(error)


@contextmanager
def refused(rule, *phrases):
    """The rule of this name refuses, also from inside a `Compose`. None stands for one that cannot be allowed."""
    with pytest.raises((RefusedError, RuntimeError)) as caught:
        yield
    error = root_cause(caught.value)
    assert isinstance(error, RefusedError), error
    assert str(error).endswith(f'allow="{rule}".') if rule else "allow=" not in str(error), error
    assert all(phrase in str(error) for phrase in phrases), error


def write_cases(folder, count=3, shape=(20, 22, 12), seed=0):
    cases = []
    for number in range(count):
        cases.append({key: str(folder / f"{key}{number}.nii.gz") for key in KEYS})
        for path, array in zip(cases[-1].values(), blobs(shape, seed + number)):
            nibabel.save(nibabel.Nifti1Image(array[0], AFFINE), path)
    return cases


def preprocessing(pixdim=2.0):
    return [
        mt.LoadImaged(KEYS, ensure_channel_first=True),
        mt.Orientationd(KEYS, "RAS"),
        mt.Spacingd(KEYS, pixdim, mode=("bilinear", "nearest")),
        mt.CropForegroundd(KEYS, "label"),
    ]


def indexed_crop(size=6, **options):
    return [
        ours.FgBgToIndicesd("label", image_key="image", **options),
        ours.RandCropByPosNegLabeld(KEYS, "label", size, num_samples=16, **INDEX_KEYS),
    ]


def entries(folder):
    return sorted(folder.glob("*.fgbg"))


@contextmanager
def one_warning(*phrases):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = [str(each.message) for each in caught if phrases[0] in str(each.message)]
    assert {each.category for each in caught if phrases[0] in str(each.message)} == {ours.FgBgWarning}
    assert all(phrase in message for phrase in phrases), message


def in_children(*jobs):
    def run(job):
        torch.set_num_threads(1)  # as a DataLoader worker does; OpenMP's threads do not survive a fork
        job()

    children = [multiprocessing.get_context("fork").Process(target=run, args=(job,)) for job in jobs]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    return [child.exitcode for child in children]


CASES = [dict(zip(KEYS, (dress(array, "meta") for array in blobs((14, 15, 12), seed))), id=seed) for seed in range(7)]


def light_chain(*more):
    crop = mt.RandCropByPosNegLabeld(KEYS, "label", 6, num_samples=2)
    return [crop, mt.RandFlipd(KEYS, 0.5, 0), *more, mt.RandScaleIntensityd("image", 0.5, prob=0.5)]


def heavy_chain(count=2):
    return [
        mt.RandCropByPosNegLabeld(KEYS, "label", 7, num_samples=count),
        mt.RandAffined(KEYS, prob=1, rotate_range=(0.4,) * 3, mode=("bilinear", "nearest")),
        mt.RandGaussianNoised("image", 1),
        mt.RandGaussianSmoothd("image", prob=1),
        mt.NormalizeIntensityd("image", nonzero=True),
        mt.RandAdjustContrastd("image", 1, retain_stats=True),
        mt.RandFlipd(KEYS, 0.5),
        mt.AsDiscreted("label", to_onehot=3),
    ]


def loader(cases=CASES, steps_of_chain=None, batch_size=2, **options):
    options = {"seed": 0, "progress": False} | options
    return ours.PatchLoader(cases, light_chain() if steps_of_chain is None else steps_of_chain, batch_size, **options)


def images(batches):
    return [batch["image"].as_tensor().tolist() for batch in batches]


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()[::2]]


def on_two_ranks(script, folder):
    """Run `script` in two gloo ranks, each with the names of this module, and return what each left in `result`."""
    start = "from tests.helpers import *\nrank, folder = int(sys.argv[1]), Path(sys.argv[2])\n"
    start += "torch.distributed.init_process_group('gloo', f'file://{folder}/meet', rank=rank, world_size=2)\n"
    end = "\n(folder / f'{rank}.json').write_text(json.dumps(result))\ntorch.distributed.barrier()\nos._exit(0)"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", start + script + end]
    ranks = [subprocess.Popen([*command, rank, folder], cwd=ROOT, env=environment) for rank in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]
