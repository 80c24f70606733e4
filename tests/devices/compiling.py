"""``python -m tests.devices.compiling`` sends each kernel through Triton's own JIT, for two GPUs that are not there."""

import itertools
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from monai_fgbg.kernels.backends.triton import launcher
from monai_fgbg.kernels.backends.triton.launch_table import AFFINE, DISPLACED, DTYPES, GRID, MOVE, VOTES, Variant
from monai_fgbg.kernels.job import Job
from monai_fgbg.kernels.tasks import AxisFilter, Combine, Reduction

FLOAT = torch.float32
MAX_STACK_BYTES = 64  # a kernel whose values spill from its registers is slow, and takes long to compile
MAX_FLOAT64_PER_VOXEL, VOXELS_PER_THREAD = 36, launcher.BLOCK // 128


def stack_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        usage = subprocess.run([tool, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])


def variants(capability):
    for path, linear in itertools.product((AFFINE, DISPLACED, GRID), (False, True)):
        yield Variant(Job, FLOAT, FLOAT, path, linear)
    for source in (FLOAT, torch.uint16):
        yield from (Variant(Job, source, FLOAT), Variant(AxisFilter, source, FLOAT), Variant(Combine, source, FLOAT))
        yield Variant(Reduction, source, torch.float64)
    for dtype in sorted(DTYPES - {FLOAT}, key=str) if capability == 90 else ():
        yield from (Variant(Job, dtype, dtype), Variant(Job, dtype, FLOAT), Variant(Job, FLOAT, dtype))
    yield Variant(Job, torch.int16, FLOAT, AFFINE, True)
    yield from (Variant(Job, torch.int8, torch.int16, path, True) for path in VOTES)


def main():
    compiled = []

    def only_compile(kernel, grid, *arguments, **options):
        compiled.append(kernel.warmup(*arguments, grid=grid, **options))

    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(only_compile, kernel, grid)
    for capability in (80, 90):
        driver = SimpleNamespace(
            get_current_device=lambda number=capability: number,
            get_current_stream=lambda device: 0,
            get_current_target=partial(GPUTarget, "cuda", capability, 32),
        )
        triton.runtime.driver.set_active(driver)
        for variant in variants(capability):
            launcher.launch(variant, torch.zeros(4, dtype=torch.int64), 0, 1, 1)
            code = compiled[-1].asm["ptx"]
            assert f"sm_{capability}" in code and len(compiled[-1].asm["cubin"]) > 1000, variant
            for kernel in compiled[-2 if variant.task is Reduction else -1 :]:
                assert stack_bytes(kernel) <= MAX_STACK_BYTES, f"{variant} has a stack of {stack_bytes(kernel)} bytes"
            if variant.task is Job and variant.path == AFFINE:
                count = len(re.findall(r"^\s*(?!mov|selp|ld|st)[a-z.\d]+\.f64", code, re.MULTILINE)) / VOXELS_PER_THREAD
                assert count <= MAX_FLOAT64_PER_VOXEL, f"{variant} has {count} float64 instructions for a voxel"
            if variant.task is Job:
                assert "fma.rn.f64" not in code, f"{variant} would round its coordinates otherwise than the CPU"
                assert bool(re.search(r"(add|mul)(\.rn)?\.f64", code)) == (variant.path != MOVE), variant
    print(f"Triton {triton.__version__} compiled {len(compiled)} kernels for sm_80 and sm_90.")


if __name__ == "__main__":
    sys.exit(main())
