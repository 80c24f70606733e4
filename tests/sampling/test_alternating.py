import numpy as np
import pytest

from monai_fgbg.sampling.alternating import alternating_draws


@pytest.mark.parametrize("sizes", [(2, 3), (1, 70), (1025, 2**20 + 1), (2**32, 5), (2**33, 7), (2**31 + 1, 2**31 + 1)])
@pytest.mark.parametrize("count", [200, 1000, 20_000])
@pytest.mark.parametrize("generator", [np.random.MT19937, np.random.PCG64])
def test_reading_ahead_equals_drawing_in_turn(sizes, count, generator):
    mine, theirs = (np.random.RandomState(generator(count)) for _ in range(2))
    expected = [(group := int(theirs.rand() >= 0.3), theirs.randint(sizes[group])) for _ in range(count)]
    np.testing.assert_array_equal(np.transpose(alternating_draws(mine, 0.3, sizes, count)), expected)
    assert mine.rand() == theirs.rand()
