"""The passes that add steps of our own to a program whose groups are formed.

What they add to the cached front decides the names of stored entries, so any new addition there must be `Unstored`.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from ...ops.op import Kind
from ...runtime.fused import Fused, array_keys_of
from ...runtime.program import (
    Group,
    Node,
    Placement,
    Program,
    Step,
    Transform,
    added_step,
    crops_in,
    has_patches,
    is_in_front,
    steps_of,
)
from ...runtime.trace_ids import Retraced
from ...transforms.cropper import Cropper, Cropperd
from ..front import Copied, Indexing, Protected, Unstored
from ..frontend.copies import is_ours, parts
from ..frontend.indexers import indexer_for, indexer_step


def protect_volumes(program: Program) -> Program:
    """Wrap the arrays that the first crop or group reads in Volumes, at the end of the cached front."""
    front = _front_of(program)
    following = next(iter(program.nodes[len(front) :]), None)
    steps = [] if following is None else steps_of([following])
    crop = next((step.crop for step in steps if step.crop), None)
    if not steps or program.obstacle or program.is_lazy:
        return program
    if crop is not None:
        keys, weights_key = crop.keys, crop.weights_key
    elif isinstance(following, Group) and (copies := list(itertools.takewhile(_only_copies, steps))):
        keys, weights_key = tuple(dict.fromkeys(key for step in copies for key in step.keys)), None
    else:
        return program
    # Pads are deferred on arrays too, so those must be Volumes before the last deferred steps, if these only pad.
    deferred = [at for at, step in enumerate(front) if step.placement is Placement.DEFERRED]
    at = min(itertools.takewhile(lambda at: front[at].kind is Kind.PAD, reversed(deferred)), default=len(front))
    added = _volumes_step(Protected(keys, weights_key, _loads_arrays(front)))
    return program.with_nodes([*program.nodes[:at], added, *program.nodes[at:]])


def _only_copies(step: Step) -> bool:
    if step.op is not None and step.kind is Kind.WARP:
        return step.op.is_merged
    return step.can_merge and step.kind is not Kind.PAD


def _front_of(program: Program) -> list[Step]:
    return steps_of(itertools.takewhile(is_in_front, program.nodes))


def _loads_arrays(steps: Sequence[Step]) -> bool:
    return any(step.traits.loads == "arrays" for step in steps)


def _volumes_step(transform: Transform) -> Step:
    return added_step("Volumes", transform, "so that no cache copies whole volumes", Placement.CACHED)


def copy_views(program: Program) -> Program:
    """Copy the patches of a first crop that runs as it is, before any step can write through them into a cache."""
    nodes: list[Node] = []
    viewed: list[Hashable] | None = None
    for node in (*program.nodes, None):
        traits = node.traits if isinstance(node, Step) else None
        is_pending = traits is not None and program.is_lazy and traits.can_be_lazy and not traits.may_write
        if viewed is not None and not is_pending:
            nodes.append(added_step("copy", Copied(viewed), "so that no later step can write into a cache"))
            viewed = None
        if isinstance(node, Step) and not is_in_front(node) and not has_patches(nodes):
            crops = [leaf for leaf in node.leaves() if leaf.traits.crops and _may_give_views(leaf.transform)]
            viewed = list(dict.fromkeys(key for leaf in crops for key in leaf.keys)) if crops else None
        nodes += [] if node is None else [node]
    return program.with_nodes(nodes)


def _may_give_views(crop: Transform) -> bool:
    cropper = crop.cropper if isinstance(crop, Cropperd) else crop
    if isinstance(cropper, Cropper) and all(map(is_ours, parts(crop))):
        return cropper._gives_views
    return not isinstance(crop, Fused)


def add_unstored_front(program: Program) -> Program:
    """Add indices and Volumes for the groups right after the front, where those do not begin with their crop."""
    front = _front_of(program)
    later = program.nodes[len(front) :]
    groups = [
        node for node in itertools.takewhile(lambda node: isinstance(node, Group), later) if isinstance(node, Group)
    ]
    added: list[Step] = []
    written: set[Hashable] = set()
    touched: set[Hashable] = set()
    casts: list[tuple[str, Hashable, torch.dtype]] = []

    def indexed(step: Step) -> Step:
        if (op := step.op) is not None:
            written.update(name for _, name in op.copied_keys)
            written.update(step.keys if op.kind is Kind.POINT and op.prob is None else ())
            casts.extend((step.name, key, dtype) for key, dtype in op.casts.items())
        earlier, crop = frozenset(touched), step.crop
        touched.update(step.keys)
        if crop is None or not crop.scans_label or crop.scanned & written:
            return step
        if crop.scanned & earlier and not crop.scanned <= set(step.keys):
            return step  # a crop can tell only of its own keys what has become of them
        indexer, cropper, keys = indexer_for(step.transform, str(len(added)))
        added.append(indexer_step(indexer, Unstored(Indexing(indexer, on_source=False))))
        return replace(step, op=replace(crop, late_index_keys=keys, earlier_casts=tuple(casts)), indexed=cropper)

    changed = []
    for group in groups:
        changed.append(group.with_leaves(indexed))
        if any(step.traits.crops for step in group.steps):
            break
    protected = [key for step in front if isinstance(step.transform, Protected) for key in step.keys]
    if keys := [key for key in array_keys_of(groups) if key not in protected]:
        weights_key = next((crop.weights_key for crop in crops_in(steps_of(groups))), None)
        added.append(_volumes_step(Unstored(Protected(keys, weights_key, _loads_arrays(front)))))
    return program.with_nodes([*front, *added, *changed, *later[len(changed) :]])


def mark_scanned_keys(program: Program) -> Program:
    """Tell each warp which keys a later cropper scans. One voxel of those more or less moves all seeded centers."""
    scanned: set[Hashable] = set()

    def marked(step: Step) -> Step:
        is_read = step.op is not None and scanned & set(step.keys)
        return replace(step, op=step.op.before_a_scan_of(frozenset(scanned))) if step.op and is_read else step

    nodes: list[Node] = []
    for node in reversed(program.nodes):
        nodes.append(node.with_leaves(marked) if isinstance(node, Group) else node)
        if isinstance(node, Group):
            scanned.update(key for crop in crops_in(node.steps) for key in crop.scanned)
        elif node.traits.crops:
            scanned.update(node.keys)
    return program.with_nodes(reversed(nodes))


def restore_trace_ids(program: Program) -> Program:
    """End with a step that puts the ids of the user's objects into the records of our copies that run as they are."""
    steps = [node for node in program.nodes if isinstance(node, Step) and not is_in_front(node) and node.user_ids]
    if not steps:
        return program
    retraced = Retraced([step.transform for step in steps], [step.user_ids for step in steps])
    return program.with_nodes(
        [*program.nodes, added_step("trace", retraced, "so that your own chain can invert the result")]
    )
