"""The port in the README: `accelerate` for every `Compose`, and `PatchLoader` for every `DataLoader`."""

import copy
import json
import pickle

import monai.data as md
import monai.transforms as mt
import nibabel
import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.transforms.utils import allow_missing_keys_mode
from monai.utils import set_determinism

import monai_fgbg as ours
from tests.helpers import KEYS, assert_same, preprocessing, write_cases

pytestmark = pytest.mark.filterwarnings("ignore", "error::monai_fgbg.FgBgWarning")
TWO_WORDS = {'"Compose"': '"monai_fgbg.accelerate"', '"DataLoader"': '"monai_fgbg.PatchLoader"'}


def step(name, keys=KEYS, **options):
    return {"_target_": name, "keys": keys, **options}


def chain(steps, **options):
    return {"_target_": "Compose", "transforms": steps, **options}


def front(keys):
    return [
        step("LoadImaged", keys),
        step("EnsureChannelFirstd", keys),
        step("Orientationd", keys, axcodes="RAS"),
        step("Spacingd", keys, pixdim=[1.1, 1.3, 2.0], mode=["bilinear", "nearest"][: len(keys)]),
        step("ScaleIntensityRanged", "image", a_min=-2, a_max=2, b_min=0, b_max=1, clip=True),
        step("EnsureTyped", keys),
    ]


def part(name, dataset, **options):
    dataloader = {"_target_": "DataLoader", "dataset": f"@{name}#dataset", "num_workers": 1, **options}
    return {"dataset": {"transform": f"@{name}#preprocessing", **dataset}, "dataloader": dataloader}


def evaluator(name, **options):
    inferer = {"_target_": "SlidingWindowInferer", "roi_size": [32] * 3, "overlap": 0}
    wired = {"val_data_loader": f"@{name}#dataloader", "postprocessing": f"@{name}#postprocessing", "network": "@net"}
    return {"_target_": "SupervisedEvaluator", "device": "cpu", "inferer": inferer, **wired, **options}


def configs(cases, folder):
    """train.json, what evaluate.json changes in it, and inference.json, as the model zoo lays them out."""
    softmax, cached = step("Activationsd", "pred", softmax=True), {"_target_": "CacheDataset", "progress": False}
    discrete = step("AsDiscreted", ["pred", "label"], argmax=[True, False], to_onehot=3)
    metric = {"_target_": "MeanDice", "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
    crop = step("RandCropByPosNegLabeld", label_key="label", spatial_size=[8] * 3, num_samples=2, image_key="image")
    net = {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 3, "kernel_size": 1}
    train = {
        "net": net,
        "train": part("train", cached | {"data": cases[:3]}, batch_size=2, shuffle=True)
        | {
            "deterministic_transforms": front(KEYS),
            "random_transforms": [crop, step("RandFlipd", prob=0.5)],
            "preprocessing": chain("$@train#deterministic_transforms + @train#random_transforms"),
            "postprocessing": chain([softmax, discrete]),
            "trainer": {
                "_target_": "SupervisedTrainer",
                "device": "cpu",
                "max_epochs": 2,
                "train_data_loader": "@train#dataloader",
                "network": "@net",
                "optimizer": {"_target_": "torch.optim.SGD", "params": "$@net.parameters()", "lr": 0.1},
                "loss_function": {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True},
                "postprocessing": "@train#postprocessing",
                "key_train_metric": {"dice": metric},
                "train_handlers": [
                    {"_target_": "ValidationHandler", "validator": "@validate#evaluator", "interval": 2}
                ],
            },
        },
        "validate": part("validate", cached | {"data": cases[3:], "cache_rate": 1}, batch_size=1, shuffle=False)
        | {
            "preprocessing": chain("%train#deterministic_transforms", lazy=False),
            "postprocessing": "%train#postprocessing",
            "evaluator": evaluator("validate", key_val_metric={"dice": metric}),
        },
    }
    invert = step("Invertd", ["pred", "label"], transform="@validate#preprocessing", orig_keys="image")
    evaluate = {
        "validate#dataset#cache_rate": 0,
        "validate#postprocessing": chain([softmax, invert | {"nearest_interp": [False, True]}, discrete]),
    }
    invert = step("Invertd", "pred", transform="@test#preprocessing", orig_keys="image", nearest_interp=False)
    save = step("SaveImaged", "pred", output_dir=str(folder), separate_folder=False, print_log=False)
    inference = {
        "net": net,
        "test": part("test", {"_target_": "Dataset", "data": [{"image": case["image"]} for case in cases[3:]]})
        | {
            "preprocessing": chain(front(["image"])),
            "postprocessing": chain([softmax, invert, step("AsDiscreted", "pred", argmax=True), save]),
            "evaluator": evaluator("test"),
        },
    }
    return train, evaluate, inference


def parsers(cases, folder, words):
    text = json.dumps(configs(cases, folder))
    for old, new in words.items():
        text = text.replace(old, new)
    train, evaluate, inference = json.loads(text)
    evaluation = ConfigParser(copy.deepcopy(train))
    evaluation.update(evaluate)
    return ConfigParser(train), evaluation, ConfigParser(inference)


def evaluated(parser, name, network):
    parser.get_parsed_content("net").load_state_dict(network.state_dict())
    (engine := parser.get_parsed_content(f"{name}#evaluator")).run()
    return engine.state.metrics.get("dice")


@pytest.mark.slow
def test_a_bundle_trains_evaluates_and_predicts_with_two_words_changed(tmp_path):
    cases = write_cases(tmp_path, 5, (64, 64, 40))  # large enough to be folded
    mine, theirs = parsers(cases, tmp_path / "mine", TWO_WORDS), parsers(cases, tmp_path / "theirs", {})
    trainer, network, seen = mine[0].get_parsed_content("train#trainer"), mine[0].get_parsed_content("net"), []

    @trainer.on(Events.ITERATION_COMPLETED)
    def note():
        seen.extend(sample["image"].meta["filename_or_obj"] for sample in trainer.state.batch)

    with torch.no_grad():  # so that each class is predicted somewhere
        network.weight[:, 0, 0, 0, 0], network.bias[:] = torch.tensor([-20, 0, 20]), torch.tensor([8, 0, -12])
    before = network.bias.clone()
    trainer.run()
    assert sorted(seen) == sorted([case["image"] for case in cases[:3]] * 4) and not network.bias.equal(before)
    summary = mine[0].get_parsed_content("train#dataloader").summary()
    assert "MONAI's speed" not in summary and "run as it is" not in summary

    during_training = mine[0].get_parsed_content("validate#evaluator").state.metrics["dice"]
    assert 0 < during_training == pytest.approx(evaluated(theirs[0], "validate", network))
    assert 0 < evaluated(mine[1], "validate", network) == pytest.approx(evaluated(theirs[1], "validate", network))

    for each in (mine, theirs):
        evaluated(each[2], "test", network)
    for name in ("image3_trans.nii.gz", "image4_trans.nii.gz"):
        found, expected = (nibabel.load(tmp_path / folder / name) for folder in ("mine", "theirs"))
        np.testing.assert_array_equal(found.affine, expected.affine)
        assert len(np.unique(expected.get_fdata())) == 3 and (found.get_fdata() != expected.get_fdata()).mean() < 1e-4


def augmented(compose):
    steps = [*preprocessing(), mt.RandSpatialCropd(KEYS, 4), mt.RandFlipd(KEYS, 0.5)]
    return compose(steps).set_random_state(0)


def inverted_without_the_image(compose, cases, _):
    sample = (steps := augmented(compose))(cases[0])
    with allow_missing_keys_mode(steps):
        return steps.inverse({"label": sample["label"]})


def inverted_as_a_batch(compose, cases, _):
    batches = md.DataLoader(md.Dataset(cases, steps := augmented(compose)), batch_size=2)
    return mt.BatchInverseTransform(steps, batches)(next(iter(batches)))


def with_test_time_augmentation(compose, cases, _):
    flips = compose([mt.RandFlipd(KEYS, 0.5, 0), mt.RandShiftIntensityd("image", 1, prob=1)]).set_random_state(0)
    averaged = md.TestTimeAugmentation(
        flips, 2, inferrer_fn=lambda images: images, return_full_data=True, progress=False
    )
    return averaged(mt.Compose(preprocessing())(cases[0]), 4).as_tensor()


def in_a_grid_dataset(compose, cases, _):
    volumes = md.Dataset(cases, compose(preprocessing()[:1]))
    steps = compose([mt.ScaleIntensityd("image"), mt.RandFlipd(KEYS, 0.5)]).set_random_state(0)
    patches = md.GridPatchDataset(volumes, md.PatchIterd(KEYS, (10, 11, 12)), steps, with_coordinates=False)
    return [patch["image"] for patch in patches]


def in_an_array_dataset(compose, cases, _):
    images, labels = (compose([mt.LoadImage(ensure_channel_first=True), mt.RandSpatialCrop(4)]) for _ in KEYS)
    dataset = md.ArrayDataset([cases[0]["image"]], images, [cases[0]["label"]], labels)
    return [each.as_tensor() for each in dataset.set_random_state(0)[0]]


def voxels(value):
    if isinstance(value, dict):
        return {key: voxels(value[key]) for key in KEYS if key in value}
    return list(map(voxels, value)) if isinstance(value, list) else np.asarray(value)


USES = {
    "one step": lambda compose, cases, _: compose(preprocessing()[0])(cases[0]),
    "no steps": lambda compose, cases, _: compose()({"image": np.ones(2)}),
    "nested": lambda compose, cases, _: compose([augmented(compose), mt.RandFlipd(KEYS, 1)]).set_random_state(1)(
        cases[0]
    ),
    "copied": lambda compose, cases, _: pickle.loads(pickle.dumps(copy.deepcopy(augmented(compose))))(cases[0]),
    "its steps joined": lambda compose, cases, _: compose([*compose(preprocessing()).transforms, mt.Flipd(KEYS)])(
        cases[0]
    ),
    "CacheDataset": lambda compose, cases, _: md.CacheDataset(cases, augmented(compose), progress=False)[1],
    "PersistentDataset": lambda compose, cases, folder: [
        md.PersistentDataset(cases, augmented(compose), folder / compose.__name__)[1] for _ in range(2)
    ],
    "SmartCacheDataset": lambda compose, cases, _: md.SmartCacheDataset(cases, augmented(compose), progress=False)[1],
    "missing keys": inverted_without_the_image,
    "BatchInverseTransform": inverted_as_a_batch,
    "TestTimeAugmentation": with_test_time_augmentation,
    "GridPatchDataset": in_a_grid_dataset,
    "ArrayDataset": in_an_array_dataset,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*whole volumes:monai_fgbg.FgBgWarning")
@pytest.mark.parametrize("use", USES)
def test_accelerate_stands_where_compose_does(use, tmp_path):
    cases = write_cases(tmp_path, 2)
    results = []
    for compose in (ours.accelerate, mt.Compose):
        set_determinism(0)  # by which `inverse` seeds the steps again
        results.append(voxels(USES[use](compose, cases, tmp_path)))
    set_determinism(None)
    assert_same(*results)
