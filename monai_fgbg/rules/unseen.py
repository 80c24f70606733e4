"""What the steps after `Invertd` make of the zeros with which it fills what a crop kept from the network."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from .chain import Change, Link, Site
from .rule import rule

_KEEP_ZEROS = {"GaussianSmooth", "MedianSmooth", "SavitzkyGolaySmooth"}


class ZeroReading(NamedTuple):
    """Later steps would take a score of 0 for foreground. A low logit mends that, unless it is `changed_by` one."""

    has_background: bool  # as the first channel of a softmax
    changed_by: Link | None


class _Copy(NamedTuple):
    """What the steps so far have done to the inverted scores at one key."""

    changed_by: Link | None = None  # before any activation
    is_softmax: bool | None = None  # None before an activation


def reading_of_zeros(site: Site, key: Hashable) -> ZeroReading | None:
    """None if the steps after the `Invertd` at `site` take the zeros at `key` for background."""
    if any(key in link.keys and (_activates(link, key) or link.family == "AsDiscrete") for link in site.before):
        return None  # they are probabilities or classes
    copies, ended = {key: _Copy()}, list[tuple[_Copy, bool]]()  # each with whether it marks a zero as foreground
    for link in site.after:
        for name in [name for name in copies if name in link.keys]:
            copy = copies[name]
            threshold = link.option("threshold", name) if link.family == "AsDiscrete" else None
            if link.family == "AsDiscrete" and link.option("argmax", name):
                ended.append((copies.pop(name), False))  # all classes tie, and the first wins
            elif threshold is not None:
                stays_zero = copy.changed_by is None or copy.changed_by.family in _KEEP_ZEROS
                ended.append((copies.pop(name), copy.is_softmax is not None or threshold <= 0 or not stays_zero))
            elif copy.is_softmax is None and _activates(link, name):
                copies[name] = copy._replace(is_softmax=bool(link.option("softmax", name)))
            elif copy.is_softmax is None and link.change is not Change.NONE and link.family != "MeanEnsemble":
                copies[name] = copy._replace(changed_by=link)
            made = [new for new, source in link.sources().items() if source == name] + [link.option("output_key")]
            copies |= {new: copies[name] for new in made if new is not None and name in copies}
    ended += [(copy, copy.is_softmax is not None) for copy in copies.values()]
    if not any(marks for _, marks in ended):
        return None
    changed_by = next((copy.changed_by for copy, _ in ended if copy.changed_by is not None), None)
    return ZeroReading(any(copy.is_softmax for copy, marks in ended if marks), changed_by)


def _activates(link: Link, key: Hashable) -> bool:
    return link.family == "Activations" and bool(link.option("sigmoid", key) or link.option("softmax", key))


@rule("unseen-scores")
def unseen_scores(link: Link, key: Hashable, changed_by: Link) -> str:
    """For scores of which a crop has kept a part from the network."""
    return (
        f"{link} fills what the network never saw of {key!r} with zeros, and after {changed_by}, an activation or a "
        f"threshold may mark those as foreground. Put {changed_by} and the activation before {link}."
    )
