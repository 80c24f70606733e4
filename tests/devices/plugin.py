"""With ``-p tests.devices.plugin``, pytest runs on the simulated device and fails a test that misuses it."""

import gc

import pytest

from tests.devices import simulated

simulated.install()

from monai_fgbg.kernels.backends.triton import validation  # noqa: E402


@pytest.fixture(autouse=True)
def the_device_is_used_rightly():
    yield
    gc.collect(1)
    for index in range(2):
        simulated.synchronize(index)
    problems = dict(simulated.problems)
    simulated.problems.clear()
    assert not problems
    faults = [validation.verdicts.pop(key) for key, fault in list(validation.verdicts.items()) if fault]
    assert not faults  # else torch has stood in for a kernel
