"""The metrics in MONAI's engines and bundles, and over ranks."""

import pickle
import subprocess
import sys

import monai.handlers
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.engines import SupervisedEvaluator

import monai_fgbg as ours
from tests.helpers import ROOT, on_two_ranks
from tests.helpers.labels import METRICS, metric_of

MAPS = torch.from_numpy(np.random.default_rng(0).integers(0, 3, (3, 2, 2, 1, 8, 9))).float()


def test_a_bundles_evaluator_scores_maps_as_monais_does():
    config = {"num_classes": 3, "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
    parser = ConfigParser(
        {"ours": config | {"_target_": "monai_fgbg.MeanDice"}, "bare": config | {"_target_": "MeanDice"}}
    )
    handlers = {name: parser.get_parsed_content(name) for name in ("ours", "bare")}
    assert [type(each.metric_fn) for each in handlers.values()] == [ours.DiceMetric, monai.metrics.DiceMetric]
    batches = [{"image": prediction, "label": label} for prediction, label in MAPS]
    evaluator = SupervisedEvaluator("cpu", batches, torch.nn.Identity(), key_val_metric=handlers)
    evaluator.run()
    assert 0 < evaluator.state.metrics["ours"] == evaluator.state.metrics["bare"] < 1
    torch.testing.assert_close(*evaluator.state.metric_details.values())


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_is_pickled_with_its_buffer_and_its_allow(name):
    metric = metric_of(ours, name, 2, allow="unscored-classes")
    first = metric(*MAPS[0])
    copy = pickle.loads(pickle.dumps(metric))
    second = copy(*MAPS[1])
    assert copy.get_buffer().equal(torch.cat([first, second]))


RANKS = """
import monai.metrics
from tests.helpers.labels import METRICS, metric_of

maps = torch.from_numpy(np.random.default_rng(0).integers(0, 4, (2, 5, 1, 8, 9, 7)))
maps[:, 1::2] %= 3  # the second rank has fewer cases, and never sees the last class
result = {}
for name in METRICS:
    metric = metric_of(ours, name, num_classes=4, reduction="mean_batch")
    for at in range(rank, 5, 2):
        metric(*maps[:, at : at + 1])
    expected = metric_of(monai.metrics, name)(*[monai.networks.one_hot(each[[0, 2, 4, 1, 3]], 4) for each in maps])
    pairs = (metric.get_buffer(), expected), (metric.aggregate(), expected.nanmean(0))
    result[name] = [[each.tolist() for each in pair] for pair in pairs]
"""


@pytest.mark.slow
def test_each_rank_gets_the_scores_of_all(tmp_path):
    for result in on_two_ranks(RANKS, tmp_path):
        assert list(result) == METRICS
        for found, expected in (pair for pairs in result.values() for pair in pairs):
            np.testing.assert_allclose(found, expected, rtol=1e-6)


WITHOUT_IGNITE = """
import sys
sys.modules["ignite"] = None
import torch, monai_fgbg
print(monai_fgbg.DiceMetric()(torch.ones(1, 1, 2), torch.ones(1, 1, 2)).item(), "numba" in sys.modules)
try:
    monai_fgbg.MeanDice()
except ImportError as error:
    print("ignite" in str(error))
"""


@pytest.mark.slow
def test_dice_needs_neither_ignite_nor_numba():
    assert subprocess.check_output([sys.executable, "-c", WITHOUT_IGNITE], cwd=ROOT).split()[-3:] == [
        b"1.0",
        b"False",
        b"True",
    ]
