"""Under each trainer, a run that was broken off and resumed has the batches and the weights of an unbroken one."""

import json
import os
import subprocess
import sys

import accelerate
import lightning
import pytest
import torch
from ignite.engine import Events
from monai.bundle import ConfigParser

from tests.helpers import CASES, KEYS, ROOT, images, loader, on_two_ranks, write_cases

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore", "error::monai_fgbg.FgBgWarning")]
ModelCheckpoint = lightning.pytorch.callbacks.ModelCheckpoint

EPOCHS, LENGTH = 3, 4


def network():
    torch.manual_seed(0)
    return torch.nn.Conv3d(1, 1, 1)


def loss_of(model, batch):
    return (model(batch["image"].as_tensor()) - batch["label"].as_tensor()).square().mean()


def weights_of(model):
    return [weight.tolist() for weight in model.parameters()]


def epochs_of(own, count=EPOCHS):
    return [images(own) for _ in range(count)]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.seen, self.validated = network(), [], {}

    def training_step(self, batch, _):
        self.seen += images([batch])
        return loss_of(self.network, batch)

    def validation_step(self, batch, number):
        if not self.trainer.sanity_checking:
            self.validated[f"{self.global_step} {number}"] = images([batch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return loader(num_threads=2)

    def val_dataloader(self):
        return loader(CASES[:4], seed=1)


class KeptData(Data):
    def setup(self, stage):
        self.own = super().train_dataloader()

    def train_dataloader(self):
        return self.own


def fit(folder, options, data, checkpoint=None, callbacks=()):
    model = Model()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", default_root_dir=folder, callbacks=[*callbacks], **quiet, **options)
    trainer.fit(model, **data(), ckpt_path=checkpoint)
    return model


DATA = {
    "a loader": lambda: {"train_dataloaders": loader(num_threads=2)},
    "validation": lambda: {"train_dataloaders": loader(num_threads=2), "val_dataloaders": loader(CASES[:4], seed=1)},
    "a DataModule": lambda: {"datamodule": Data()},
    "a DataModule that keeps its loader": lambda: {"datamodule": KeptData()},
}
RELOADED = {"reload_dataloaders_every_n_epochs": 1}


@pytest.mark.parametrize("end", ["max_epochs", "max_steps"])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        *((name, {}) for name in DATA),
        ("a DataModule", RELOADED),
        ("a DataModule that keeps its loader", RELOADED),
        ("a loader", {"limit_train_batches": 3}),
        ("a DataModule", {"limit_train_batches": 3} | RELOADED),
        ("validation", {"val_check_interval": 2}),
        ("validation", {"check_val_every_n_epoch": 2}),
    ],
    ids=str,
)
def test_lightning_resumes_from_every_checkpoint(tmp_path, end, data, options, monkeypatch):
    monkeypatch.setattr("monai_fgbg.compiler.verify._first", lambda _: None)  # dozens of loaders have one chain
    length = options.get("limit_train_batches", LENGTH)
    options = options | {end: EPOCHS * (length if end == "max_steps" else 1)}
    by_default = ModelCheckpoint(tmp_path / "default", save_top_k=-1)
    by_step = ModelCheckpoint(tmp_path / "steps", every_n_train_steps=1, save_top_k=-1)
    whole = fit(tmp_path, options, DATA[data], callbacks=[by_default, by_step])
    assert whole.seen == [batch for epoch in epochs_of(loader()) for batch in epoch[:length]]
    saved = {path: torch.load(path)["global_step"] for path in sorted(tmp_path.glob("*/*.ckpt"))}
    assert len(saved) > EPOCHS * length
    for path, steps_done in saved.items():
        if steps_done == EPOCHS * length:
            continue
        resumed = fit(tmp_path / "again", options, DATA[data], path)
        miscounts = end == "max_steps" and path.parent.name == "default"  # Lightning then skips a number
        if miscounts and data == "a DataModule" and options.items() >= RELOADED.items():
            assert len({str(batch) for batch in whole.seen[:steps_done] + resumed.seen}) == len(whole.seen)
            continue
        assert resumed.seen == whole.seen[steps_done:], path
        assert weights_of(resumed) == weights_of(whole)
        assert miscounts or resumed.validated.items() <= whole.validated.items()


def test_lightning_resumed_twice(tmp_path):
    def run(steps, checkpoint=None):
        saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
        return fit(tmp_path, {"max_steps": steps}, DATA["validation"], checkpoint, [saving]).seen

    seen = run(4) + run(8, tmp_path / "step=4.ckpt") + run(16, tmp_path / "step=8.ckpt")
    assert seen == [batch for epoch in epochs_of(loader(), 4) for batch in epoch]


def test_lightning_s_other_uses(tmp_path):
    fixed = fit(tmp_path, {"max_epochs": 2, "overfit_batches": 2}, lambda: {"train_dataloaders": loader(fixed=True)})
    assert fixed.seen == images(loader())[:2] * 2
    model = Model()
    model.predict_step = lambda batch, *_: images([batch])[0]
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    assert trainer.predict(model, loader()) == images(loader())


RANKS = """
import json, sys, warnings
from pathlib import Path
from tests.helpers import loader
from tests.loader.test_frameworks import Data, ModelCheckpoint, fit, lightning, weights_of
import monai_fgbg

class Keep(lightning.Callback):
    def __init__(self, name):
        self.name = name

    def on_train_end(self, trainer, model):
        Path(f"{self.name} {trainer.global_rank}.json").write_text(json.dumps([model.seen, weights_of(model)]))

if __name__ == "__main__":
    warnings.simplefilter("error", monai_fgbg.FgBgWarning)
    options = {"max_epochs": 3, "devices": 2, "strategy": sys.argv[1]}
    data = (lambda: {"datamodule": Data()}) if sys.argv[1] == "ddp" else lambda: {"train_dataloaders": loader()}
    saving = ModelCheckpoint("default", "{step}", save_top_k=-1)
    by_step = ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
    fit(".", options, data, callbacks=[Keep("whole"), saving, by_step])
    fit(".", options, data, "steps/step=3.ckpt", [Keep("3")])
    if sys.argv[1] == "ddp":
        fit(".", options, data, "default/step=2.ckpt", [Keep("2")])
"""


@pytest.mark.parametrize(("strategy", "stops"), [("ddp", [2, 3]), ("ddp_spawn", [3])])
def test_lightning_on_two_ranks(tmp_path, strategy, stops):
    (tmp_path / "train.py").write_text(RANKS)
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}
    path = os.pathsep.join([str(ROOT), *sys.path])
    environment = os.environ | loopback | {"PYTHONPATH": path}
    subprocess.run([sys.executable, "train.py", strategy], cwd=tmp_path, env=environment, check=True, timeout=400)

    def run_of(name):
        return [json.loads((tmp_path / f"{name} {rank}.json").read_text()) for rank in (0, 1)]

    (first, weights), (second, _) = whole = run_of("whole")
    assert len({str(batch) for batch in first + second}) == 12
    for stop in stops:
        assert run_of(stop) == [[seen[stop:], weights] for seen, _ in whole]


def monai_run(folder, checkpoint=None, **saving):
    from monai.engines import SupervisedEvaluator, SupervisedTrainer
    from monai.handlers import CheckpointLoader, CheckpointSaver, ValidationHandler

    model, own, seen, validated = network(), loader(num_threads=2), [], []
    model.register_forward_hook(
        lambda _, inputs, __: (seen if model.training else validated).append(inputs[0].tolist())
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    evaluator = SupervisedEvaluator(torch.device("cpu"), loader(CASES[:4], fixed=True), model)
    trainer = SupervisedTrainer(torch.device("cpu"), EPOCHS, own, model, optimizer, torch.nn.MSELoss())
    state = {"net": model, "optimizer": optimizer, "trainer": trainer, "loader": own}
    handlers = [ValidationHandler(1, evaluator), CheckpointSaver(folder, state, save_interval=1, **saving)]
    for handler in handlers + ([CheckpointLoader(checkpoint, state)] if checkpoint else []):
        handler.attach(trainer)
    trainer.run()
    return seen, weights_of(model), validated


@pytest.mark.parametrize(("name", "steps_done"), [("epoch=1", 4), ("iteration=4", 4), ("iteration=6", 6)])
def test_monai_s_trainer_and_evaluator(tmp_path, name, steps_done):
    seen, weights, validated = monai_run(tmp_path, epoch_level="epoch" in name)
    assert seen == [batch for epoch in epochs_of(loader()) for batch in epoch]
    assert validated == images(loader(CASES[:4])) * EPOCHS
    resumed = monai_run(tmp_path / "again", tmp_path / f"checkpoint_{name}.pt")
    assert resumed[:2] == (seen[steps_done:], weights)


def test_a_bundle(tmp_path):
    steps = [
        {"_target_": "LoadImaged", "keys": KEYS, "ensure_channel_first": True},
        {"_target_": "monai.transforms.RandCropByPosNegLabeld", "keys": KEYS, "label_key": "label", "spatial_size": 6},
        {"_target_": "RandFlipd", "keys": KEYS, "prob": 0.5},
    ]
    state = {"net": "@net", "optimizer": "@optimizer", "loader": "@loader"}
    config = {
        "cases": write_cases(tmp_path, 4),
        "chain": {"_target_": "Compose", "transforms": steps},
        "loader": {"_target_": "monai_fgbg.PatchLoader", "cases": "@cases", "chain": "@chain", "seed": 0},
        "net": {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 1, "kernel_size": 1},
        "optimizer": {"_target_": "torch.optim.SGD", "params": "$@net.parameters()", "lr": 0.1},
        "saver": {"_target_": "CheckpointSaver", "save_dir": str(tmp_path), "save_dict": state, "save_interval": 1},
        "resume": {
            "_target_": "CheckpointLoader",
            "load_path": f"{tmp_path}/checkpoint_epoch=1.pt",
            "load_dict": state,
        },
        "trainer": {
            "_target_": "SupervisedTrainer",
            "device": "cpu",
            "max_epochs": "@epochs",
            "train_data_loader": "@loader",
            "network": "@net",
            "optimizer": "@optimizer",
            "loss_function": "$torch.nn.MSELoss()",
            "train_handlers": "@handlers",
        },
    }

    def run(epochs, handler):
        parser, seen = ConfigParser(config | {"epochs": epochs, "handlers": [handler]}), []
        model = parser.get_parsed_content("net")
        model.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].tolist()))
        parser.get_parsed_content("trainer").run()
        return seen, weights_of(model)

    seen, weights = run(3, "@saver")
    assert len({str(batch) for batch in seen}) == 12
    assert run(2, "@resume") == (seen[4:], weights)


def spleen_bundle(cases, folder, target, ranks):
    """The layout of the model zoo's train.json, with what multi_gpu_train.json adds to it."""

    def step(name, keys=KEYS, **options):
        return {"_target_": name, "keys": keys, **options}

    def part(name, data, batch_size, shuffle):
        dataset = {"_target_": "CacheDataset", "data": data, "transform": f"@{name}#preprocessing", "progress": False}
        own = {"_target_": target, "dataset": f"@{name}#dataset", "batch_size": batch_size, "num_workers": 2}
        if ranks == 1:
            return {"dataset": dataset, "dataloader": own | {"shuffle": shuffle}}
        sampler = {"_target_": "DistributedSampler", "dataset": f"@{name}#dataset"}
        sampler |= {"even_divisible": shuffle, "shuffle": shuffle}
        return {
            "dataset": dataset,
            "sampler": sampler,
            "dataloader": own | {"shuffle": False, "sampler": f"@{name}#sampler"},
        }

    fixed = [
        step("LoadImaged"),
        step("EnsureChannelFirstd"),
        step("Orientationd", axcodes="RAS"),
        step("Spacingd", pixdim=[1.5, 1.5, 2.0], mode=["bilinear", "nearest"]),
        step("ScaleIntensityRanged", "image", a_min=-2, a_max=2, b_min=0, b_max=1, clip=True),
        step("EnsureTyped"),
    ]
    crop = step("RandCropByPosNegLabeld", label_key="label", spatial_size=[8] * 3, num_samples=2, image_key="image")
    invert = step("Invertd", ["pred", "label"], transform="@validate#preprocessing", orig_keys="image")
    post = [step("Activationsd", "pred", softmax=True), invert | {"nearest_interp": [False, True]}]
    post.append(step("AsDiscreted", ["pred", "label"], argmax=[True, False], to_onehot=3))
    metric = {"_target_": "MeanDice", "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
    saver = {"_target_": "CheckpointSaver", "save_dir": str(folder), "save_dict": {"model": "@net"}, "save_final": True}
    return {
        "net": {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 3, "kernel_size": 1},
        "network": "@net"
        if ranks == 1
        else {"_target_": "torch.nn.parallel.DistributedDataParallel", "module": "@net"},
        "train": part("train", cases[:4], 1, True)
        | {
            "preprocessing": {"_target_": "Compose", "transforms": [*fixed, crop]},
            "trainer": {
                "_target_": "SupervisedTrainer",
                "device": "cpu",
                "max_epochs": 4,
                "train_data_loader": "@train#dataloader",
                "network": "@network",
                "optimizer": {"_target_": "torch.optim.SGD", "params": "$@net.parameters()", "lr": 0.1},
                "loss_function": {"_target_": "DiceCELoss", "to_onehot_y": True, "softmax": True},
                "train_handlers": [
                    {"_target_": "ValidationHandler", "validator": "@validate#evaluator", "interval": 4},
                    saver,
                ],
            },
        },
        "validate": part("validate", cases[4:], 1, False)
        | {
            "preprocessing": {"_target_": "Compose", "transforms": fixed},
            "evaluator": {
                "_target_": "SupervisedEvaluator",
                "device": "cpu",
                "val_data_loader": "@validate#dataloader",
                "network": "@net",
                "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16] * 3},
                "postprocessing": {"_target_": "Compose", "transforms": post},
                "key_val_metric": {"dice": metric},
            },
        },
    }


def run_spleen_bundle(folder, ranks):
    """The files of each epoch, the weights, and the metric of our loader and of MONAI's."""
    cases = [{key: str(folder / f"{key}{number}.nii.gz") for key in KEYS} for number in range(7)]
    mine, theirs = (
        ConfigParser(spleen_bundle(cases, folder, target, ranks)) for target in ("monai_fgbg.PatchLoader", "DataLoader")
    )
    trainer, model, seen = mine.get_parsed_content("train#trainer"), mine.get_parsed_content("net"), []
    note = lambda engine: seen.append(engine.state.batch[0]["image"].meta["filename_or_obj"][-8])  # noqa: E731
    trainer.add_event_handler(Events.ITERATION_COMPLETED, note)
    before = weights_of(model)
    trainer.run()
    assert weights_of(model) != before
    theirs.get_parsed_content("net").load_state_dict(model.state_dict())
    theirs.get_parsed_content("validate#evaluator").run()
    metrics = [each.get_parsed_content("validate#evaluator").state.metrics["dice"] for each in (mine, theirs)]
    return ["".join(seen[at : at + 4 // ranks]) for at in range(0, len(seen), 4 // ranks)], weights_of(model), metrics


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_bundle_with_only_the_target_of_its_loaders_changed(tmp_path, ranks):
    write_cases(tmp_path, 7)
    script = "from tests.loader.test_frameworks import run_spleen_bundle\nresult = run_spleen_bundle(folder, 2)"
    results = [run_spleen_bundle(tmp_path, 1)] if ranks == 1 else on_two_ranks(script, tmp_path)
    epochs = ["".join(shares) for shares in zip(*(seen for seen, _, _ in results))]
    assert [sorted(epoch) for epoch in epochs] == [list("0123")] * 4 and len(set(epochs)) > 1
    for _, weights, (found, expected) in results:
        assert weights == results[0][1] and found == pytest.approx(expected) and found > 0


def own_loop(own, model, optimizer, backward, steps, save=None):
    seen = []
    while len(seen) < steps:
        for batch in own:
            optimizer.zero_grad()
            backward(loss_of(model, batch))
            optimizer.step()
            seen += images([batch])
            if save:
                save(len(seen))
    return seen, weights_of(model)


@pytest.mark.parametrize("stop", [4, 6])
def test_fabric(tmp_path, stop):
    def run(resumed):
        fabric, model = lightning.Fabric(accelerator="cpu"), network()
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
        own = loader(device=fabric.device, seed=None if resumed else 0)
        state = {"model": model, "optimizer": optimizer, "loader": own}
        if resumed:
            fabric.load(tmp_path / str(stop), state)
            return own_loop(own, model, optimizer, fabric.backward, 12 - stop)
        return own_loop(own, model, optimizer, fabric.backward, 12, lambda at: fabric.save(tmp_path / str(at), state))

    seen, weights = run(False)
    assert run(True) == (seen[stop:], weights)


@pytest.mark.parametrize("stop", [4, 6])
def test_accelerate(tmp_path, stop):
    def run(resumed):
        hugging, model = accelerate.Accelerator(cpu=True), network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        own = loader(device=hugging.device, seed=None if resumed else 0)
        model, optimizer, own = hugging.prepare(model, optimizer, own)
        hugging.register_for_checkpointing(own)
        if resumed:
            hugging.load_state(tmp_path / str(stop))
            return own_loop(own, model, optimizer, hugging.backward, 12 - stop)
        return own_loop(own, model, optimizer, hugging.backward, 12, lambda at: hugging.save_state(tmp_path / str(at)))

    seen, weights = run(False)
    assert run(True) == (seen[stop:], weights)
