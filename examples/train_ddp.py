"""Trains on several ranks from one shared patch cache.

    torchrun --nproc-per-node 2 examples/train_ddp.py --cache-dir cache --images imagesTr --labels labelsTr

On several machines, give all of them the same --cache-dir, on a file system with working locks.
"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

import torch
from monai.data import DataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import Compose, LoadImaged, NormalizeIntensityd, Orientationd
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from monai_fgbg import FgBgToIndicesd, PatchCacheDataset, PatchCollate, RandCropByPosNegLabeld

KEYS = ("image", "label")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, required=True, help="a folder of NIfTI files")
    parser.add_argument("--labels", type=Path, required=True, help="a folder of labels with the same names")
    parser.add_argument("--cache-dir", type=Path, required=True)
    parser.add_argument("--size", type=int, default=32, help="the patch length, a multiple of 4")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=0, help="loader processes per rank")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def make_dataset(images: Path, labels: Path, cache_dir: Path, size: int) -> PatchCacheDataset:
    cases = [{"image": str(path), "label": str(labels / path.name)} for path in sorted(images.glob("[!.]*.nii*"))]
    if not cases:
        raise SystemExit(f"There are no NIfTI files in {images}.")
    transform = Compose(
        [
            LoadImaged(KEYS, ensure_channel_first=True),
            Orientationd(KEYS, "RAS"),
            NormalizeIntensityd("image"),
            FgBgToIndicesd("label", compact=True),
            RandCropByPosNegLabeld(
                KEYS,
                "label",
                size,
                num_samples=4,
                fg_indices_key="label_fg_indices",
                bg_indices_key="label_bg_indices",
                pad_mode="constant",
            ),
        ]
    )
    return PatchCacheDataset(cases, transform, cache_dir)


def main() -> None:
    arguments = parse_arguments()
    local_rank = int(os.environ["LOCAL_RANK"])
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)

    # Every rank calls prepare(). Each builds what no other has claimed, and returns when all entries exist.
    dataset = make_dataset(arguments.images, arguments.labels, arguments.cache_dir, arguments.size)
    built = dataset.prepare(progress=local_rank == 0)
    distributed.init_process_group("nccl" if on_gpu else "gloo")
    rank = distributed.get_rank()

    # The loader seeds the croppers from its generator. With one seed for all, every rank would draw alike.
    generator = torch.Generator().manual_seed(arguments.seed * distributed.get_world_size() + rank)
    sampler: DistributedSampler[int] = DistributedSampler(dataset, seed=arguments.seed)
    loader = DataLoader(dataset, arguments.workers, sampler=sampler, generator=generator, collate_fn=PatchCollate())

    torch.manual_seed(arguments.seed)
    network = DistributedDataParallel(UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=1).to(device))
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    loss_function = DiceCELoss(to_onehot_y=True, softmax=True)
    centers, losses = [], []
    for epoch in range(arguments.epochs):
        sampler.set_epoch(epoch)
        for batch in loader:
            image, label = (batch[key].as_tensor().to(device) for key in KEYS)
            optimizer.zero_grad()
            loss = loss_function(network(image), label > 0)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            centers += torch.stack(batch["image"].meta["crop_center"], dim=1).tolist()

    summary = {"rank": rank, "cases_built": built, "last_loss": losses[-1], "first_centers": centers[:16]}
    print(json.dumps(summary) + "\n", end="", flush=True)  # one write, so that the ranks' lines do not mix
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
