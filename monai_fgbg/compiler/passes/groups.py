"""The passes that decide which steps are folded, which are cached, and which form a group."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from ...ops.moves import Crop
from ...ops.op import Kind
from ...patches.boxes import BoxKeys
from ...runtime.program import Group, Node, Placement, Program, Step, count_fixed, crops_in, has_patches, is_in_front
from ..front import Deferring, Indexing
from ..frontend.indexers import indexer_for, indexer_of, indexer_step, serves, with_compact_indexer
from ..verify import why_op_differs

LAZY = "MONAI's lazy mode runs it; pass resample_once=True, or lazy=False to Compose"


def check_foldable(program: Program) -> Program:
    """Give each step that cannot be folded its `reason`, with the way out if there is one."""
    steps = program.steps
    front = count_fixed(steps)
    may_be_deferred = [step.can_merge and (program.resample_once or step.kind is Kind.PAD) for step in steps[:front]]
    return program.with_nodes(
        replace(step, reason=_why_not_folded(step, program) or "") if at >= front or may_be_deferred[at] else step
        for at, step in enumerate(steps)
    )


def _why_not_folded(step: Step, program: Program) -> str | None:
    if step.op is None:
        return step.reason
    is_eager_crop = step.crop is not None and not step.crop.can_be_pending
    if program.obstacle or (program.is_lazy and step.traits.can_be_lazy and not (step.is_lazy or is_eager_crop)):
        return program.obstacle or LAZY
    if reason := step.op.why_not_for_patches():
        return reason
    if step.box_path.left_behind and not all(leaf.op is None or leaf.op.is_affine for leaf in step.leaves()):
        return "no box can follow it"
    if step.children and step.boxes:
        return "its croppers have boxes"
    for child in step.children:
        if reason := _why_not_folded(child, program) or (child.op.why_inexact() if child.op else None):
            return f"of its {child.name}, {reason}"
    if step.box_path.obstacle or step.crop or step.op.why_inexact():
        return step.box_path.obstacle  # a cropper was compared when it was copied, and an inexact op has no equal
    return why_op_differs(step)


def form_groups(program: Program) -> Program:
    """Place the fixed steps at the start in the cached front, and gather the steps that can be folded into groups."""
    nodes: list[Node] = []
    waiting = program.steps
    while (at := next((at for at, step in enumerate(waiting) if step.crop), None)) is not None:
        nodes, waiting = _through_crop(program, nodes, waiting[:at], waiting[at], waiting[at + 1 :])
    return program.with_nodes(_with_steps(program, nodes, waiting))


def _with_steps(program: Program, nodes: Sequence[Node], steps: Sequence[Step]) -> list[Node]:
    """`nodes`, and then `steps`, among which no random crop can be folded."""
    nodes, waiting = list(nodes), list(steps)
    while waiting:
        step, run = waiting[0], []
        if step.traits.is_fixed and all(map(is_in_front, nodes)):
            nodes.append(replace(step, placement=Placement.CACHED))
        elif run := _run_after(program, waiting, None, has_patches(nodes)):
            nodes.append(Group(tuple(run), _carried_boxes(run), program.resample_once))
        elif reason := step.reason or (step.op and step.op.why_inexact()):
            nodes.append(replace(step, reason=reason))
        else:
            nodes.append(Group((step,), step.box_path.carried))
        waiting = waiting[len(run) or 1 :]
    return nodes


def _through_crop(
    program: Program, nodes: list[Node], earlier: list[Step], step: Step, later: list[Step]
) -> tuple[list[Node], list[Step]]:
    """`nodes` with all up to the crop `step` and the rest of its group, and the steps that remain."""
    crop = step.crop
    assert crop is not None
    earlier = with_compact_indexer(earlier, crop)
    run = [] if step.reason else _run_before(program, earlier, crop, all(map(is_in_front, nodes)))
    nodes = _with_steps(program, nodes, earlier[: len(earlier) - len(run)])
    in_front, indexer = all(map(is_in_front, nodes)), next((each for each in run if serves(each, crop)), None)
    steps = [each for each in run if each is not indexer]
    deferred = steps[: count_fixed(steps)] if in_front else []
    # A single pad before the crop is exact. After anything else, indices count in the voxels of the source.
    is_exact = len(steps) == 1 and steps[0].kind is Kind.PAD and not crop.pads
    on_source = bool(steps) and not (is_exact and (not crop.draws_centers or (crop.label_key is not None and in_front)))

    nodes += [replace(each, placement=Placement.DEFERRED, wrapper=Deferring(each.transform)) for each in deferred]
    if indexer is not None and in_front:
        wrapper = Indexing(indexer.transform, on_source) if deferred else None
        nodes.append(replace(indexer, placement=Placement.CACHED, wrapper=wrapper))
    elif indexer is not None:
        nodes.append(replace(indexer, reason="it comes after a step that is not cached"))
    elif in_front and crop.scans_label:
        added, cropper, keys = indexer_for(step.transform)
        nodes.append(indexer_step(added, Indexing(added, on_source)))
        traits = step.traits._replace(scans=False)
        step = replace(step, transform=cropper, op=replace(crop, given_index_keys=keys), traits=traits)
    if step.reason:
        return [*nodes, step], later
    after = _run_after(program, later, crop.keys, has_patches=True)
    members, boxes = (*steps[len(deferred) :], step, *after), step.boxes or step.box_path.carried
    group = Group(members, boxes, program.resample_once, on_source, _clipped_first(deferred))
    return [*nodes, group], later[len(after) :]


def _merging(program: Program, step: Step, has_patches: bool = False) -> Step | None:
    """`step` as one that shares a resampling with its neighbors, if it can. Warps can only under `resample_once`."""
    if step.op is None or step.reason or program.is_lazy:
        return None
    if step.kind is not Kind.WARP:
        return step if step.can_merge else None
    merged = step.op.merged() if program.resample_once and (step.can_merge or has_patches) else None
    return None if merged is None else replace(step, op=merged)


def _run_after(
    program: Program, steps: Sequence[Step], keys: Collection[Hashable] | None, has_patches: bool
) -> list[Step]:
    """The first of `steps` that form a group. Where that merges warps or moves boxes, they may name only `keys`."""
    takes_any = not (program.resample_once or any(step.boxes for step in program.steps))

    def member(step: Step) -> Step | None:
        if takes_any:
            is_folded = step.op is not None and not (step.reason or step.op.why_inexact())
            return step if is_folded and not crops_in([step]) else None
        suits = step.kind is not Kind.PAD and (keys is None or set(step.keys) <= set(keys))
        return _merging(program, step, has_patches) if suits else None

    return [step for step in itertools.takewhile(bool, map(member, steps)) if step]


def _run_before(program: Program, earlier: Sequence[Step], crop: Crop, in_front: bool) -> list[Step]:
    """The last of the `earlier` steps that are in the group of `crop`, with its indexer among them."""
    cached = count_fixed(earlier) if in_front else 0
    indexer, indexed_keys = indexer_of(earlier, crop)
    scanned = crop.scanned | indexed_keys
    if (crop.index_keys and not indexed_keys) or not scanned <= set(crop.keys) or program.is_lazy or program.obstacle:
        return []
    start = len(earlier)
    while start and (
        earlier[start - 1] is indexer or _merges_before(program, earlier[start - 1], crop, scanned, start <= cached)
    ):
        start -= 1
    run = list(earlier[start:])
    if indexer is not None and (
        indexer not in run or any(step.traits.is_fixed for step in run[run.index(indexer) + 1 :])
    ):
        return []
    if program.resample_once:
        # Fixed steps on arrays stay cached. Only a pad at the very end is worth leaving to the crop.
        while (
            start < cached
            and _gives_arrays(earlier[:start])
            and not all(step is indexer or step.kind is Kind.PAD for step in earlier[start:cached])
        ):
            start += 1
        return [_merging(program, step) or step for step in earlier[start:]]
    # A pad needs indices of the padded grid, which only the cached front can make.
    can_index = (crop.label_key is not None and cached == len(earlier)) or not crop.draws_centers
    return run if can_index and sum(step is not indexer for step in run) == 1 and not crop.pads else []


def _merges_before(program: Program, step: Step, crop: Crop, scanned: Collection[Hashable], is_cached: bool) -> bool:
    suits = (program.resample_once or step.kind is Kind.PAD) and set(step.keys) <= set(crop.keys)
    if not (suits and step.op is not None and _merging(program, step)):
        return False
    if (intensity_map := step.op.intensity_map) is not None and set(scanned) & set(step.keys):
        # The index must see what it would have seen: a fixed threshold can be carried back through a rising window.
        only_image = crop.label_key is not None and crop.label_key not in step.keys
        return is_cached and only_image and bool(intensity_map.scale > 0)
    return True


def _gives_arrays(steps: Sequence[Step]) -> bool:
    """Whether `steps` are known to give arrays. Cases can also come as Volumes."""
    return next((step.traits.loads for step in reversed(steps) if step.traits.loads), None) == "arrays"


def _carried_boxes(steps: Sequence[Step]) -> BoxKeys | None:
    return next((step.box_path.carried for step in steps if step.box_path.carried), None)


def _clipped_first(deferred: Sequence[Step]) -> frozenset[Hashable]:
    """The keys on which, of the `deferred` steps, a clip comes before the first that interpolates."""
    clipped: set[Hashable] = set()
    first: dict[Hashable, bool] = {}
    for op in filter(None, (step.op for step in deferred)):
        if op.intensity_map is not None and op.intensity_map.clips:
            clipped.update(op.keys)
        first = {key: key in clipped for key, mode in op.key_modes.items() if mode.linear} | first
    return frozenset(key for key, is_clipped in first.items() if is_clipped)
