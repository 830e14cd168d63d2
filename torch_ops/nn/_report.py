"""The report that ``accelerate`` and ``pack`` return, and how it prints."""

import collections
import dataclasses
import re


@dataclasses.dataclass(repr=False)
class Report:
    """What ``accelerate`` or ``pack`` did. Dicts map modules' names to their fate, or its cause."""

    replaced: dict[str, str] = dataclasses.field(default_factory=dict)
    fused: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    batch_dependent: dict[str, str] = dataclasses.field(default_factory=dict)
    """In batch-invariant mode: the modules whose bits may still depend on the batch."""
    matrix_weights: dict[str, int] = dataclasses.field(default_factory=dict)
    """How many each module holds. Embedding tables, which are only looked up, do not count."""
    unserved: dict[str, str] = dataclasses.field(default_factory=dict)
    """The modules whose matrix weights our kernels do not serve, replaced or not."""
    packed: dict[str, str] = dataclasses.field(default_factory=dict)
    """The layers that have packed weights, since this call or an earlier one."""
    not_packed: dict[str, str] = dataclasses.field(default_factory=dict)
    """The linear layers that ``pack`` left dense."""
    bytes_saved: int = 0
    """By this call of ``pack``."""
    relative_errors: dict[str, float] = dataclasses.field(default_factory=dict)
    """Of each weight that this call packed: the Frobenius norm of its change, over its own."""
    _of_pack: bool = False

    @property
    def largest_relative_error(self) -> float:
        return max(self.relative_errors.values(), default=0.0)

    @property
    def served_share(self) -> float:
        """Of the matrix weights, from 0 to 1."""
        return self._share_of([*self.matrix_weights.keys() - self.unserved.keys()])

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(vars(Report()) | state)  # An older pickle lacks the later fields.

    def __repr__(self) -> str:
        total = sum(self.matrix_weights.values())
        lines = self._packing_summary()
        lines.append(
            f"Our kernels serve {_percent(self.served_share)} of {total:,} matrix weights."
        )
        if self.unserved:
            lines.append(f"The rest is held by: {len(self.unserved)}")
            lines += [
                f"  {label}: {_percent(self._share_of(names))}, {text}"
                for label, text, names in _groups(self.unserved)
            ]
        sections = {
            "Packed": self.packed,
            "Not packed": self.not_packed,
            "Replaced": self.replaced,
            "Fused": self.fused,
            "Skipped": self.skipped,
            "Still batch-dependent": self.batch_dependent,
        }
        for title, entries in sections.items():
            if entries or title == "Replaced":
                lines.append(f"{title}: {len(entries)}")
                lines += [f"  {label}: {text}" for label, text, _ in _groups(entries)]
        return "\n".join(lines)

    def _packing_summary(self) -> list[str]:
        if not self.relative_errors:
            why = ' See "Not packed" below.' if self.not_packed else " No linear layer is dense."
            return [f"This call packed nothing.{why}"] if self._of_pack else []
        worst = max(self.relative_errors, key=self.relative_errors.__getitem__) or "the model"
        error = f"The largest relative error is {self.largest_relative_error:.2%}, in {worst}."
        return [
            f"Packing saved {self.bytes_saved:,} bytes. "
            + (error if self.largest_relative_error else "No weight has changed."),
            "Packed layers are no faster on the CPU, or on GPUs other than Hopper.",
        ]

    def _share_of(self, names: list[str]) -> float:
        held = sum(self.matrix_weights.get(name, 0) for name in names)
        return held / max(sum(self.matrix_weights.values()), 1)


def label_of(entries: dict[str, str]) -> str:
    """The modules and their texts, on one line."""
    labels = collections.defaultdict(list)
    for label, text, _ in _groups(entries):
        labels[text].append(label)
    return "; ".join(f"{', '.join(each)}, since {text}" for text, each in labels.items())


def _percent(share: float) -> str:
    """A percentage that shows 0% or 100% only if it is exactly that."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def _groups(entries: dict[str, str]) -> list[tuple[str, str, list[str]]]:
    """A label, the text and the names, for modules that differ only in their layer's number."""
    groups = collections.defaultdict(list)
    for name, text in entries.items():
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text].append(name)
    return [
        (f"{pattern} ({len(names)})" if len(names) > 1 else names[0] or "(the model)", text, names)
        for (pattern, text), names in groups.items()
    ]
