"""`compile`, which turns the steps of a chain into a program, and `stages_of`, which makes that runnable."""

from __future__ import annotations

from collections.abc import Callable

from monai.transforms import Compose

from ..ops.registry import ReadContext
from ..runtime.fused import Fused, FusedSamples
from ..runtime.program import Group, Program, Step, Transform, crops_in, nodes_by_stage, steps_of
from .frontend.reader import read_chain
from .passes.boxes import follow_boxes
from .passes.exact import fold_exactly
from .passes.groups import check_foldable, form_groups
from .passes.lazy import fold_lazy_moves
from .passes.rules import add_checks, refuse_stray_boxes
from .passes.stages import add_unstored_front, copy_views, mark_scanned_keys, protect_volumes, restore_trace_ids

PASSES: tuple[Callable[[Program], Program], ...] = (
    fold_lazy_moves,  # in MONAI's lazy mode, whether crops and flips can run at once
    follow_boxes,  # which steps the detection boxes can follow
    check_foldable,  # why a step cannot be folded; this compares each op with the installed MONAI
    form_groups,  # the cached front with its indexers, and the groups of folded steps
    refuse_stray_boxes,  # the detection boxes must follow each step that moves their image
    fold_exactly,  # the fixed steps that no group has taken work on whole volumes
    protect_volumes,  # cached arrays become Volumes, which nothing copies or writes to
    copy_views,  # after a crop that is not folded, patches get memory of their own
    add_unstored_front,  # indices and Volumes for a crop that comes after random steps
    mark_scanned_keys,  # where a warp must repeat MONAI's rounding
    add_checks,  # the rules, for the steps whose input the prepared case does not show
    restore_trace_ids,  # the traces name the user's own steps
)


def compile(chain: Compose, context: ReadContext, resample_once: bool) -> Program:
    """The program for `chain`, which must be our own copy of the user's: the steps of the program are its own."""
    program = read_chain(chain, context, resample_once)
    for rewrite in PASSES:
        program = rewrite(program)
    return program


def stages_of(program: Program) -> list[Transform]:
    """The transforms of a `Compose` that runs `program`. Groups that follow each other share one."""
    stages: list[Transform] = []
    for nodes in nodes_by_stage(program):
        if isinstance(first := nodes[0], Step):
            stages.append(first.wrapper or first.transform)
        else:
            groups = [node for node in nodes if isinstance(node, Group)]
            makes_lists = any(crop.makes_list for crop in crops_in(steps_of(groups)))
            stages.append((FusedSamples if makes_lists else Fused)(groups))
    return stages
