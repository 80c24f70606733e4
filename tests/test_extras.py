import subprocess
import sys

import pytest

import monai_fgbg as ours


def volume_of(name, folder_itself=False):
    def use(folder):
        (folder / name).touch()
        ours.Volume(folder if folder_itself else folder / name)

    return use


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("zarr", "zarr", volume_of("zarr.json", folder_itself=True)),
        ("tifffile", "tiff", volume_of("a.tif")),
        ("h5py", "hdf5", volume_of("a.h5")),
        ("blosc2", "blosc2", volume_of("a.b2nd")),
        ("blosc2", "blosc2", lambda folder: ours.PatchCacheDataset([], [], folder, compression="blosc2")),
        ("filelock", "cache", lambda folder: ours.PatchCacheDataset([1], [], folder)[0]),
    ],
)
def test_a_missing_package_names_its_extra(module, extra, use, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"monai_fgbg\[{extra}\]"):
        use(tmp_path)


@pytest.mark.slow
def test_the_package_imports_without_any_extra():
    extras = [
        "aiohttp",
        "blosc2",
        "h5py",
        "imagecodecs",
        "indexed_gzip",
        "matplotlib",
        "tifffile",
        "tqdm",
        "zarr",
    ]
    absent = f"import sys; sys.modules.update(dict.fromkeys({extras}))"
    output = subprocess.check_output([sys.executable, "-c", f"{absent}; import monai_fgbg.cli; print('imported')"])
    assert output.split()[-1] == b"imported"  # what MONAI imports may complain first
