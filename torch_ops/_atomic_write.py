"""Files that appear whole or not at all."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_ABANDONED_AFTER_S = 3600


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which replaces ``path`` unless the block raises."""
    drafts = path.parent / "drafts"
    drafts.mkdir(parents=True, exist_ok=True)
    draft = drafts / uuid.uuid4().hex
    try:
        yield draft
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink(missing_ok=True)
            for other in drafts.iterdir():  # What killed writers have left.
                if other.stat().st_mtime < time.time() - _ABANDONED_AFTER_S:
                    other.unlink()
