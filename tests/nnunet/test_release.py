"""The seeded batches of each release stay as they are."""

import numpy as np
import pytest

from tests.release.nnunet import nnunet_batches
from tests.release.test_promises import RELEASES, releases_with


@releases_with("nnunet_batches")
@pytest.mark.slow
@pytest.mark.usefixtures("preprocessed")
def test_seeded_batches_stay(name):
    current = nnunet_batches()
    for what, recorded in RELEASES[name]["nnunet_batches"].items():
        np.testing.assert_allclose(current[what], recorded, rtol=1e-5, atol=1e-2, err_msg=what)
