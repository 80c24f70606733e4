"""Other libraries on one job: 16 patches of 96^3 with two keys, half on foreground, as one batch.

Their negatives are not limited by an image threshold, as ours and MONAI's are.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import monai_fgbg as ours

from .batches import FETCHES, batch_job, our_job
from .cases import KEYS, PATCH, Case, both_cases, without_metadata
from .disk import megabytes, patch_cache, saved
from .measure import Job, Row, metadata, race, skipped

BATCH = 4 * FETCHES


def torchio_job(case: Case) -> Job:
    """`LabelSampler`, called once per subject for 4 patches, as its `Queue` does."""
    import torchio

    label = torchio.LabelMap(tensor=(case["label"] > 0).to(torch.uint8))
    subject = torchio.Subject(image=torchio.ScalarImage(tensor=case["image"]), label=label)
    sampler = torchio.LabelSampler(PATCH, "label", {0: 1, 1: 1})

    def batch() -> Any:
        patches: Any = [patch for _ in range(FETCHES) for patch in sampler(subject, 4)]
        return next(iter(torchio.SubjectsLoader(patches, batch_size=BATCH)))

    return batch


def dali_job(case: Case) -> Job:
    """`random_mask_pixel` and `slice` on the CPU, fed without a copy. It draws one patch per sample."""
    from nvidia.dali import fn, math, pipeline_def, types

    image = np.ascontiguousarray(case["image"].numpy()[0])
    label = np.ascontiguousarray(case["label"].numpy()[0], np.uint8)  # a quarter as much for it to scan
    size = np.array(PATCH)

    @pipeline_def(
        batch_size=BATCH, num_threads=torch.get_num_threads(), device_id=None, exec_async=False, exec_pipelined=False
    )
    def pipeline() -> Any:
        inputs = [fn.external_source([[array] * BATCH], cycle=True, no_copy=True) for array in (image, label)]
        center = fn.segmentation.random_mask_pixel(inputs[1], foreground=fn.random.coin_flip(probability=0.5))
        start = math.clamp(center - types.Constant(size // 2), 0, types.Constant(image.shape - size))
        start = fn.cast(start, dtype=types.INT32)
        return tuple(fn.slice(volume, start=start, shape=PATCH, axes=(0, 1, 2)) for volume in inputs)

    built = pipeline()
    built.build()
    return built.run


def nnunet_job(case: Case, folder: Path) -> Job:
    """nnU-Net's Blosc2 files, reader and cropping, with 10,000 stored foreground locations."""
    from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
    from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2

    random = np.random.default_rng(0)
    image, label = case["image"].numpy(), case["label"].numpy().astype(np.int8)
    blocks, chunks = comp_blosc2_params(image.shape, PATCH, image.itemsize)
    label_blocks, label_chunks = comp_blosc2_params(label.shape, PATCH, label.itemsize)
    properties = {"locations": random.choice(np.argwhere(label[0]), 10_000)}
    folder.mkdir()
    nnUNetDatasetBlosc2.save_case(
        image, label, properties, str(folder / "case"), chunks, blocks, label_chunks, label_blocks
    )
    dataset = nnUNetDatasetBlosc2(str(folder), ["case"])
    size = np.array(PATCH)

    def batch() -> Any:
        outputs = [torch.empty(BATCH, 1, *PATCH, dtype=dtype) for dtype in (torch.float32, torch.int16)]
        for row in range(BATCH):
            *volumes, _, stored = dataset.load_case("case")
            last = volumes[0].shape[1:] - size
            start = random.choice(stored["locations"]) - size // 2 if row % 2 else random.integers(last + 1)
            box = [[low, low + length] for low, length in zip(np.clip(start, 0, last).tolist(), PATCH)]
            for output, volume in zip(outputs, volumes):
                output[row] = torch.from_numpy(crop_and_pad_nd(volume, box, 0))
        return outputs

    return batch


def available(name: str, make: Callable[[], Job]) -> list[tuple[str, Job]]:
    try:
        return [(name, make())]
    except ImportError as error:
        skipped(name, error)
        return []


def run() -> Iterator[Row]:
    for name, tracked in both_cases():
        case = {key: without_metadata(tracked)[key].contiguous() for key in KEYS}
        with metadata(False), tempfile.TemporaryDirectory() as folder:
            peers = available("TorchIO", partial(torchio_job, case)) + available("DALI", partial(dali_job, case))
            if peers:
                yield from race(f"batch, no metadata, {name}", our_job(case, copy_cache=False), *peers)

            root = Path(folder)
            for peer in available("nnU-Net's loading", partial(nnunet_job, case, root / "nnunet")):
                files = saved(case, root / "source")
                for compression, work in ((None, "batch from disk"), ("blosc2", "batch from disk with Blosc2")):
                    dataset = patch_cache(files, root / str(compression), compression=compression)
                    yield from race(f"{work}, {name}", batch_job(dataset, ours.PatchCollate()), peer)
                sizes = megabytes(root / "nnunet"), megabytes(root / "blosc2")
                yield Row(f"cache size with Blosc2, {name}", "nnU-Net's files", *sizes, "MB")
