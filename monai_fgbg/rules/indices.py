"""Indices that do not fit the label, the options or the keys of the cropper that gets them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from .._core.names import describe
from .chain import Site
from .rule import rule

REORDER = "Put flips, rotations, pads and resampling before the indexer or after the cropper."


@rule("stale-indices")
def stale_indices(label: Any, evidence: Callable[[], str | None]) -> str | None:
    """Indices that do not remember their grid. `evidence` says what shows that `label` was moved after indexing."""
    if (found := evidence()) is None:
        return None
    return f"The indices for the {describe('label', label)} are stale: {found}. {REORDER}"


def refuse_random_moves_of_indices(site: Site) -> None:
    """Refuse a random move between the cropper at `site` and its indexer now, and not when it first fires."""
    label, wanted = site.link.option("label_key"), site.link.option("fg_indices_key") or site.link.option("indices_key")
    if wanted is None or not site.link.is_certain:
        return
    move = None
    for link in (link for link in reversed(site.before) if label in link.keys):
        if wanted in (f"{label}{getattr(link.step, name, '')}" for name in ("fg_postfix", "indices_postfix")):
            if move is not None:
                stale_indices(None, lambda: f"{move} can move {label!r} after {link} has made them")  # noqa: B023
            return
        if link.is_spatial and link.is_random and link.can_fire and not link.shares_one_grid:  # indices follow those
            move = link


@rule("ignored-option")
def ignored_option(label: Any, options: Sequence[str]) -> str | None:
    """A cropper that is given indices does not scan. Its `options` would have left out some of their entries."""
    if not options:
        return None
    return (
        f"The cropper's {' and '.join(options)} would have no effect: it was given indices for the "
        f"{describe('label', label)}, and they hold voxels that this would leave out. Move the option to the indexer."
    )


@rule("missing-key")
def missing_key(argument: str, key: Hashable, present: Collection[Hashable]) -> str | None:
    """An `argument` of a cropper names a `key` that is not `present`."""
    if key in present:
        return None
    return (
        f"The cropper's {argument} is {key!r}, but the keys beside the {describe('label')} are {list(present)}, so it "
        "would have no effect. Correct or remove it, or pass allow_missing_keys=True if only some cases have that key."
    )


@rule("unused-indices")
def unused_indices(sample: Mapping[Hashable, Any]) -> str | None:
    """A label is about to be scanned for a cropper, though `sample` has indices that no such scan gives."""
    if not (keys := [key for key, value in sample.items() if getattr(value, "_patch_size", None) is not None]):
        return None
    return (
        f"The indices {keys} for the {describe('label')} were chosen by the content of patches, but the cropper "
        "would scan the label by its own rules. Name them in its fg_indices_key and bg_indices_key."
    )
