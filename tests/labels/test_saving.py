"""Our NIfTI files beside MONAI's, and what a failed write leaves."""

import gzip
import os
import signal
import tracemalloc
from pathlib import Path

import monai.transforms as mt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor

from monai_fgbg._core.checks import UnsupportedError
from monai_fgbg.labels import nifti
from monai_fgbg.labels.saving import save_image
from tests.helpers import AFFINE, backends, dress, layouts, needs_cuda, seeds, shapes

LABEL = MetaTensor(np.random.default_rng(0).integers(0, 4, (1, 40, 41, 42), np.uint8), affine=torch.tensor(AFFINE))
posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs fork and limits on files")


def saver(folder, **options):
    return mt.SaveImage(folder, **{"separate_folder": False, "print_log": False} | options)


def contents(folder):
    read = {".gz": gzip.decompress, ".nii": bytes}
    return {path.relative_to(folder): read[path.suffix](path.read_bytes()) for path in folder.rglob("*.*")}


def assert_same_files(factory, image, *more, ours=None, times=1, **options):
    folders = factory.mktemp("ours"), factory.mktemp("monai")
    steps = [saver(folder, **options) for folder in folders]
    for _ in range(times):
        ours(steps[0]) if ours else save_image(steps[0], image, *more)
        steps[1](image, *more)
    assert contents(folders[0]) == contents(folders[1]) != {}


@given(
    shapes(2, 3),
    st.sampled_from([1, 1, 3]),
    st.sampled_from(["u1", "i2", "f4", "f8"]),
    st.sampled_from([np.float32, "uint8", torch.int16, np.float64, None]),
    st.sampled_from([".nii.gz", ".nii"]),
    st.booleans(),
    backends,
    layouts,
    seeds,
)
def test_files_equal_monais(
    tmp_path_factory, monkeypatch, shape, channels, dtype, stored, ending, squeeze, backend, layout, seed
):
    monkeypatch.setattr(nifti, "_SLAB_VOXELS", 100)
    monkeypatch.setattr(nifti, "_TILE_VOXELS", 50)
    image = dress(np.random.default_rng(seed).uniform(0, 200, (channels, *shape)).astype(dtype), backend, layout)
    squeeze &= shape[0] > 1  # MONAI fails on one voxel
    assert_same_files(
        tmp_path_factory,
        image,
        output_dtype=stored,
        output_ext=ending,
        squeeze_end_dims=squeeze,
        resample=False,
        times=2,
    )


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize(
    "change", [mt.Identity(), mt.Orientation("LPS"), mt.Spacing(2.5)], ids=lambda step: type(step).__name__
)
def test_a_loaded_scan_goes_back_as_by_monai(tmp_path_factory, change, resample):
    saver(source := tmp_path_factory.mktemp("source"))(LABEL)
    image = change(mt.LoadImage(ensure_channel_first=True)(source / "0_trans.nii.gz"))
    assert_same_files(tmp_path_factory, image, resample=resample, separate_folder=True)
    assert_same_files(tmp_path_factory, image.numpy(), dict(image.meta), resample=resample)


def test_small_labels_stand_for_a_wider_dtype(tmp_path_factory):
    assert_same_files(
        tmp_path_factory,
        LABEL.float(),
        ours=lambda step: save_image(step, LABEL, dtype=torch.float32),
        output_dtype=None,
    )


@needs_cuda
def test_labels_on_a_gpu(tmp_path_factory):
    assert_same_files(tmp_path_factory, LABEL, ours=lambda step: save_image(step, LABEL.cuda()))


def test_the_volume_is_not_widened(tmp_path):
    label = np.zeros((1, 160, 160, 160), np.uint8)
    tracemalloc.start()
    save_image(saver(tmp_path), label)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * label.nbytes


def test_the_path_is_noted(tmp_path):
    image = LABEL.clone()
    step = saver(tmp_path, savepath_in_metadict=True)
    save_image(step, image)
    assert os.path.exists(image.meta["saved_to"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_ext": ".png"}, "writer"),
        ({"output_ext": ".img", "writer": "NibabelWriter"}, "not a .nii"),
        ({"output_dtype": np.float16}, "nibabel does not take"),
    ],
)
def test_other_files_are_left_to_monai(tmp_path, options, reason):
    with pytest.raises(UnsupportedError, match=reason):
        save_image(saver(tmp_path, **options), LABEL)
    assert not [*tmp_path.iterdir()]


@posix_only
@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
def test_a_write_that_runs_out_of_room_leaves_the_old_file(tmp_path, ending):
    import resource

    save_image(saver(tmp_path, output_ext=ending), LABEL[:, :3])
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"Cannot write .*0_trans.nii"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
            save_image(saver(tmp_path, output_ext=ending), LABEL)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@posix_only
def test_a_kill_leaves_no_file_of_that_name(tmp_path, monkeypatch):
    def killed_halfway(voxels):
        yield voxels.ravel()[: voxels.size // 2]
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(nifti, "_in_file_order", killed_halfway)
    if not (child := os.fork()):
        try:
            nifti.write_nifti(tmp_path / "a.nii", b"", LABEL.numpy()[0], np.dtype("f4"))
        finally:
            os._exit(1)
    assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGKILL
    (left,) = tmp_path.iterdir()
    assert left.stat().st_size and left.name.startswith(".") and ".nii" not in left.name


@posix_only
def test_a_replaced_file_keeps_its_permissions_and_its_links(tmp_path):
    (real := tmp_path / "real.nii.gz").touch(0o600)
    Path(tmp_path, "0_trans.nii.gz").symlink_to(real)
    save_image(saver(tmp_path), LABEL)
    assert real.stat().st_mode & 0o777 == 0o600 and mt.LoadImage()(real).equal(LABEL[0].float())
