import collections
import dataclasses
import re


@dataclasses.dataclass(repr=False)
class Report:
    """What ``accelerate`` did. Each field maps modules' names to what became of them, or why."""

    replaced: dict[str, str] = dataclasses.field(default_factory=dict)
    fused: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    batch_dependent: dict[str, str] = dataclasses.field(default_factory=dict)
    """In batch-invariant mode: the modules whose bits may still depend on the batch."""

    def __repr__(self) -> str:
        sections = {"Replaced": self.replaced, "Fused": self.fused, "Skipped": self.skipped}
        if self.batch_dependent:
            sections["Still batch-dependent"] = self.batch_dependent
        return "\n".join(
            line
            for title, entries in sections.items()
            for line in (f"{title}: {len(entries)}", *_lines(entries))
        )


def _lines(entries: dict[str, str]) -> list[str]:
    """One for all the modules that differ only in their layer's number."""
    groups = collections.defaultdict(list)
    for name, text in entries.items():
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text].append(name)
    return [
        f"  {pattern} ({len(names)}): {text}"
        if len(names) > 1
        else f"  {names[0] or '(the model)'}: {text}"
        for (pattern, text), names in groups.items()
    ]
