"""One conformance suite for the three kernels, against a float64 reference that is built on `np.pad`."""

import itertools
import mmap
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_fgbg.kernels.backend import host_backend
from monai_fgbg.kernels.backends.torch import TORCH
from monai_fgbg.kernels.backends.triton import TRITON
from monai_fgbg.kernels.job import (
    ADD,
    AT_LEAST,
    BORDER,
    CLIP,
    CONSTANT,
    DIVIDE,
    EDGED,
    IS_CLASS,
    MIRROR,
    MULTIPLY,
    STANDARDIZE_NONZERO,
    SYMMETRIC,
    Job,
    PointOp,
)
from monai_fgbg.kernels.operations import batched, run_jobs, smooth
from tests.helpers import dress, needs_cuda

PADDINGS = {CONSTANT: "edge", BORDER: "edge", MIRROR: "reflect", SYMMETRIC: "symmetric", EDGED: "edge"}
MARGIN = 60
POINTS = {
    ADD: lambda values, first, _: values + first,
    MULTIPLY: lambda values, first, _: values * first,
    DIVIDE: lambda values, first, _: values / first,
    CLIP: np.clip,
    STANDARDIZE_NONZERO: lambda values, mean, deviation: np.where(values != 0, (values - mean) / deviation, 0),
    AT_LEAST: lambda values, first, _: 1.0 * (values >= first),
    IS_CLASS: lambda values, first, _: 1.0 * (np.trunc(values) == first),
}


@pytest.fixture(params=["torch", "numba", pytest.param("triton", marks=needs_cuda)])
def run(request):
    """Runs a job on NumPy voxels, and returns the result."""
    on_gpu = request.param == "triton"
    backend = host_backend() if request.param == "numba" else TRITON if on_gpu else TORCH

    def run_job(source, matrix, size, linear, padding=BORDER, fill=0, point_ops=(), dtype=torch.float32, within=None):
        origin, shape = within or ((0, 0, 0), source.shape[1:])
        if on_gpu and source.flags.writeable and min(source.strides) >= 0:
            source = torch.from_numpy(source).cuda()
        out = torch.full((len(source), *size), 77, dtype=dtype, device="cuda" if on_gpu else "cpu")
        fill = np.full(len(source), fill, float)
        backend.run([Job(source, origin, shape, np.array(matrix, float), out, linear, padding, fill, point_ops)])
        return out.cpu()

    run_job.name = request.param
    return run_job


def reference(volume, matrix, size, linear, padding=BORDER, fill=0, point_ops=()):
    padded = np.pad(volume.astype(np.float64), [(0, 0)] + [(MARGIN, MARGIN)] * 3, PADDINGS[padding])
    inside = np.pad(np.ones(volume.shape[1:]), MARGIN, constant_values=float(padding not in (CONSTANT, EDGED)))[None]
    places = np.asarray(matrix)[:, :3] @ np.indices(size).reshape(3, -1) + np.asarray(matrix)[:, 3:]

    def sample(values, linear=linear):
        if not linear:
            return values[(slice(None), *np.rint(places).astype(int) + MARGIN)]
        below = np.floor(places).astype(int)
        return sum(
            values[(slice(None), *below + corner + MARGIN)] * (1 - abs(below + corner - places)).prod(axis=0)
            for corner in np.array(list(itertools.product((0, 1), repeat=3)))[..., None]
        )

    values = sample(padded)
    for code, *numbers in point_ops:
        values = POINTS[code](values, *(np.reshape(each, (-1, 1)) for each in numbers))
    weights = sample(inside, linear and padding != EDGED)
    return (values * weights + fill * (1 - weights)).reshape(-1, *size)


def random_job(seed):
    random = np.random.default_rng(seed)
    shape, size = (tuple(random.choice([1, 2, 7, 12, 19], 3).tolist()) for _ in range(2))
    matrix = np.column_stack([random.uniform(-0.7, 0.7, (3, 3)), random.uniform(-2, shape)])
    if seed % 4 == 0:  # flips and turns, mostly inside
        matrix[:, :3] = np.eye(3)[random.permutation(3)] * random.choice([-1, 1], 3)
        shape = (21, 20, 22)
        matrix[:, 3] = np.where(matrix[:, :3].sum(1) < 0, 19, random.integers(-1, 2))
    return random.integers(0, 100, (2, *shape)), matrix, size


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("linear", [pytest.param(False, marks=pytest.mark.slow), True])
def test_random_jobs(run, linear, padding):
    point_ops = PointOp(MULTIPLY, [2, -1]), PointOp(ADD, [1, 5]), PointOp(CLIP, [-np.inf, -60], [150, np.inf])
    for seed in range(8):
        volume, matrix, size = random_job(8 * padding + seed)
        options = (matrix, size, linear, padding, -7, point_ops if seed % 3 else ())
        source = dress(volume.astype("f4"), layout=["c", "fortran", "strided", "channels_last"][seed // 2])
        np.testing.assert_allclose(run(source, *options), reference(volume, *options), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["u1", "i2", "?", "i1", "i4", "i8", "f8"])
@pytest.mark.parametrize("seed", [4, 5])
def test_other_dtypes(run, dtype, seed):
    volume, matrix, size = random_job(seed)
    volume = (volume - 50 * (dtype[0] in "if")).astype(dtype)
    for linear in (False, True):
        found = run(volume, matrix, size, linear, CONSTANT, 1)
        np.testing.assert_allclose(found, reference(volume, matrix, size, linear, CONSTANT, 1), atol=1e-3)
    kept = run(volume, matrix, size, False, CONSTANT, 1, dtype=torch.from_numpy(volume).dtype)
    np.testing.assert_array_equal(kept, reference(volume, matrix, size, False, CONSTANT, 1))


@pytest.mark.parametrize("code", POINTS)
def test_points_round_as_float32_does(run, code):
    volume, points = np.arange(-20, 40, dtype="f4").reshape(2, 2, 3, 5), (PointOp(code, [3, -7], 11.0),)
    expected = POINTS[code](volume, np.float32([3, -7]).reshape(2, 1, 1, 1), np.float32(11))
    np.testing.assert_array_equal(run(volume, np.eye(3, 4), (2, 3, 5), False, point_ops=points), expected)


@pytest.mark.parametrize("padding", PADDINGS)
def test_stretches_along_the_axes(run, padding):
    volume = np.random.default_rng(0).random((2, 9, 12, 7), np.float32)
    for start in (1, -3):
        matrix = [[0, 0.7, 0, start], [0, 0, -1.3, 10], [0.4, 0, 0, 0.2]]
        options = (matrix, (11, 8, 6), True, padding, 5, (PointOp(ADD, 1),))
        np.testing.assert_allclose(run(volume, *options), reference(volume, *options), atol=1e-5)


@pytest.mark.parametrize("shape", [(20, 3, 5), (2, 13, 8), (19, 5, 31), (3, 4, 97), (18, 2, 230), (1, 40, 33)])
@pytest.mark.parametrize("taps", [(1, 3, 7), (9, 1, 1), (17, 21, 41)])
def test_filters_of_any_length_on_rows_of_any_length(shape, taps):
    random = np.random.default_rng(0)
    expected = volume = random.random((2, *shape), np.float32)
    weights = [random.random(count, np.float32) for count in taps]
    for axis, own in enumerate(weights, 1):
        expected = ndimage.correlate1d(expected, own, axis, mode="constant")
    smooth(torch.from_numpy(volume), weights, out := torch.full(volume.shape, np.nan))
    np.testing.assert_allclose(out, expected, rtol=1e-5)


@pytest.mark.slow
def test_large_integers_are_moved_unchanged(run):
    volume = np.arange(8).reshape(1, 2, 2, 2) + 2**60
    found = run(volume, np.eye(3, 4) * 0.9, (2, 2, 3), False, CONSTANT, -1, dtype=torch.int64)
    np.testing.assert_array_equal(found, np.pad(volume, [(0, 0)] * 3 + [(0, 1)], constant_values=-1))


def test_long_rows_halves_and_a_reversed_read_only_source(run):
    volume = np.random.default_rng(0).random((1, 3, 4, 200), np.float32)[:, ::-1, :, ::-1]
    volume.flags.writeable = False
    for linear in (False, True):
        options = ([[1, 0, 0, 0.5], [0, 0.5, 0, 0.25], [0, 0, 0.5, 1]], (2, 5, 390), linear)
        np.testing.assert_allclose(run(volume, *options), reference(volume, *options), atol=5e-5)


@pytest.mark.parametrize("linear", [False, True])
def test_a_box_of_the_volume(run, linear):
    volume = np.random.default_rng(0).random((1, 20, 20, 20), np.float32)
    options = ([[0.9, 0.1, 0, 6], [0, 1.1, 0.1, 14], [0.1, 0, 1, -3]], (5, 8, 8), linear, MIRROR)
    found = run(volume[:, 5:13, 13:, :7], *options, within=((5, 13, 0), (20, 20, 20)))
    np.testing.assert_allclose(found, reference(volume, *options), atol=1e-5)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("linear", [False, True])
def test_degenerate_matrices_read_nothing_outside(run, linear, padding):
    guarded = np.full((1, 9, 9, 9), np.nan, np.float32)
    volume = guarded[:, 3:6, 3:6, 3:6]
    volume[...] = np.arange(27).reshape(3, 3, 3)
    for matrix in (np.zeros((3, 4)), np.ones((3, 4)) * 0.4, np.eye(3, 4)[[0, 0, 0]]):
        expected = reference(volume, matrix, (3, 3, 3), linear, padding)
        np.testing.assert_allclose(run(volume, matrix, (3, 3, 3), linear, padding), expected, atol=1e-4)
    for scale in (1e6, -1e12, 1e19, 1e300, 1e-300):
        found = run(volume, np.array([[1, -1, 1, 0], [0, 1, -1, 1], [1, 0, 1, -1]]) * scale, (3, 3, 3), linear, padding)
        assert 0 <= found.min() <= found.max() <= 26


@pytest.mark.parametrize("linear", [False, True])
def test_past_two_to_the_31_voxels(run, linear):
    shape = (1, 1100, 1400, 1400)
    volume = np.ndarray(shape, np.uint8, mmap.mmap(-1, np.prod(shape)))  # untouched pages take no memory
    volume[0, -4:, -4:, -4:] = corner = np.arange(64).reshape(4, 4, 4)
    for matrix in (np.eye(3, 4), np.array([[0.8, 0.1, 0, 0.3], [0, 0.9, 0.1, 0.2], [0.1, 0, 0.8, 0.4]])):
        far = matrix + np.column_stack([np.zeros((3, 3)), np.subtract(shape[1:], 4)])
        # Torch converts its source, so it gets the box, as it does in use. The others address the whole volume.
        within = ((1090, 1390, 1390), shape[1:]) if run.name == "torch" else None
        found = run(volume[:, 1090:, 1390:, 1390:] if within else volume, far, (4, 4, 4), linear, within=within)
        np.testing.assert_allclose(found, reference(corner[None], matrix, (4, 4, 4), linear), atol=1e-3)


@needs_cuda
def test_jobs_of_different_kinds_run_together():
    jobs, expected, device = [], [], "cuda"
    for seed, dtype in enumerate([torch.float32, torch.uint8, torch.float16, torch.bfloat16]):
        volume, matrix, size = random_job(seed)
        source, out = torch.tensor(volume, dtype=dtype, device=device), torch.empty(2, *size, device=device)
        jobs.append(Job(source, (0, 0, 0), volume.shape[1:], matrix, out, bool(seed % 2), seed, np.zeros(2)))
        expected.append(reference(volume, matrix, size, seed % 2, seed))
    with batched():
        run_jobs(jobs)
    for job, values in zip(jobs, expected):
        np.testing.assert_allclose(job.out.cpu(), values, atol=1e-3)


def in_a_new_process(code):
    return subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2], text=True)


@pytest.mark.slow
def test_a_loader_takes_numba_only_for_more_than_plain_crops_of_pictures():
    code = """
import sys, numpy as np, monai.transforms as mt, monai_fgbg
picture = np.arange(3 * 9 * 9, dtype="f4").reshape(3, 9, 9)
for flips in ([], [mt.RandFlipd("a", 1, 1)]):
    chain = [mt.RandSpatialCropSamplesd("a", 4, num_samples=2), *flips]
    patches = next(iter(monai_fgbg.PatchLoader([{"a": picture}], chain, progress=False)))["a"].numpy()
    patches = patches[..., ::-1] if flips else patches
    print("numba" in sys.modules, all((patch - patch.min() == picture[:, :4, :4]).all() for patch in patches))
"""
    assert in_a_new_process(code).split() == ["False", "True", "True", "True"]


@pytest.mark.slow
def test_kernels_are_imported_on_use_and_need_no_writable_folder():
    code = """
import sys, numpy as np, monai.transforms as mt, monai_fgbg
print("numba" in sys.modules or "monai_fgbg.kernels.backends.triton.launcher" in sys.modules)
from numba.core import caching
caching._CacheLocator.ensure_cache_path = lambda self: open("/", "w")
print(monai_fgbg.accelerate([mt.RandFlipd("a", 1, 1)])({"a": np.eye(2, dtype="f4")[None]})["a"].tolist())
"""
    assert in_a_new_process(code).split("\n")[:2] == ["False", "[[[0.0, 1.0], [1.0, 0.0]]]"]
