"""Imports a module of ours as soon as somebody imports the part of PyTorch that it extends."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def import_after(trigger: str, follower: str) -> None:
    if trigger in sys.modules:
        _import_or_warn(follower)
    else:
        sys.meta_path.insert(0, _Watcher(trigger, follower))


def _import_or_warn(name: str) -> None:
    # This runs inside somebody else's import, which a change in PyTorch must not make us break.
    try:
        importlib.import_module(name)
    except Exception as error:
        warnings.warn(f"{name} does not fit this PyTorch and stays off: {error!r}", stacklevel=1)


class _Watcher:
    """A finder that leaves the finding to the others."""

    def __init__(self, trigger: str, follower: str) -> None:
        self.trigger, self.follower = trigger, follower
        self.is_asking_others = False  # One of them may be a watcher too.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.trigger or self.is_asking_others:
            return None
        self.is_asking_others = True
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
        finally:
            self.is_asking_others = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_follow(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _import_or_warn(self.follower)

            spec.loader.exec_module = execute_and_follow  # type: ignore[method-assign]
        return spec
