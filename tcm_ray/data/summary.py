"""What was understood of a source, for people to check."""

from dataclasses import dataclass, field
from typing import Any

from tcm_ray.data.levels import Levels
from tcm_ray.data.listing import Listing

_MOST_LINES = 5  # of one kind


@dataclass(frozen=True)
class Survey:
    """The images and classes of a source, and what is left out."""

    count: int
    channels: int | None  # from a few of the images; None if they have not been looked at
    class_names: tuple[str, ...]
    class_counts: tuple[int, ...]
    class_origin: str  # where the classes come from, or why there are none
    left_out: dict[str, list[str]] = field(default_factory=dict)  # the images' names, by reason
    notes: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        colour = {1: "grey ", 3: "RGB "}.get(self.channels or 0, "")
        counted = [f"{name} {count:,}" for name, count in zip(self.class_names, self.class_counts, strict=True)]
        classes = f"{len(counted):,} classes, from {self.class_origin}: {', '.join(_few(counted, 8))}"
        left_out = [f"left out {len(names):,}: {reason}, such as {names[0]}" for reason, names in self.left_out.items()]
        return [
            f"{self.count:,} {colour}images",
            classes if counted else f"no classes: {self.class_origin}".removesuffix(": "),
            *_few(left_out, _MOST_LINES),
            *self.notes,
        ]


def _few(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most + 1 else [*items[:most], f"and {len(items) - most:,} more"]


def notes(listing: Listing) -> tuple[str, ...]:
    """On the files that gave no images."""
    unsupported = [f"not read: {name}, which is {advice}" for name, advice in listing.unsupported.items()]
    excluded = [f"not read: {name}, excluded by {pattern}" for name, pattern in listing.excluded.items()]
    kinds = (unsupported, excluded, sorted(listing.notes))
    return tuple(line for lines in kinds for line in _few(lines, _MOST_LINES // 2))


def outcome(skipped: dict[str, str], count: int, verb: str, levels: Levels | None) -> list[str]:
    """What decoding added to the survey. `skipped` has some or all of the `count` unreadable files."""
    lines = [f"{verb} {name!r}: {reason}" for name, reason in list(skipped.items())[:_MOST_LINES]]
    if count:
        lines.append(f"{count:,} unreadable files were {verb}; report.json names them")
    if levels:
        lines.append(f"in images of more than 8 bits, {levels[0]:g} became black and {levels[1]:g} white (--levels)")
    return lines


def report(survey: Survey, listing: Listing, held_out: int, levels: Levels | None) -> dict[str, Any]:
    """The content of report.json."""
    return {
        "images": survey.count,
        "classes": dict(zip(survey.class_names, survey.class_counts, strict=True)),
        "classes_from": survey.class_origin if survey.class_names else None,
        "levels": levels,
        "held_out": held_out,
        "left_out": {reason: {"images": len(names), "first": names[:10]} for reason, names in survey.left_out.items()},
        "skipped": [{"name": name, "reason": reason} for name, reason in listing.unreadable.items()],
        "not_read": listing.unsupported,
        "not_images": listing.ignored,
    }
