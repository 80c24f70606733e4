import subprocess
import sys

import numpy as np
import pytest

import monai_fgbg as ours


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("cc3d", "regions", lambda _: ours.region_table(np.ones((1, 2, 2)), connected=True)),
        ("zarr", "zarr", ours.Volume),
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
    absent = "import sys; sys.modules.update(dict.fromkeys(['blosc2', 'cc3d', 'matplotlib', 'tqdm', 'zarr']))"
    output = subprocess.check_output([sys.executable, "-c", f"{absent}; import monai_fgbg.cli; print('imported')"])
    assert output.split() == [b"imported"]
