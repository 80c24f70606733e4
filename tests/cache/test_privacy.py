"""What is written is no more open than its sources."""

import os
import stat

import numpy as np
import pytest

from tests.helpers.commands import sample

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it sets the modes of files")


@pytest.fixture
def label(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(path := tmp_path / "data/label.npy", np.eye(32))
    umask = os.umask(0o022)
    yield path
    os.umask(umask)


def modes(paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


MODES = pytest.mark.parametrize(
    ("of_folder", "of_file", "expected"),
    [(0o755, 0o644, 0o644), (0o755, 0o600, 0o600), (0o755, 0o640, 0o640), (0o700, 0o644, 0o600), (0o711, 0o444, 0o644)],
)


@MODES
@pytest.mark.slow
def test_the_output_of_sample(label, tmp_path, of_folder, of_file, expected):
    label.parent.chmod(of_folder)
    label.chmod(of_file)
    assert sample(tmp_path / "out", "--num-samples", "1", label=label) == 0
    assert modes((tmp_path / "out").iterdir()) == {expected}
