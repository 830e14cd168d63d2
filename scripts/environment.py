"""Prints the path of a Python that has the given packages, installing the missing ones.

The Python that runs this is used as it is if it has them all, which needs no network. Otherwise
they go into .venv, which also sees this Python's packages, so its PyTorch is kept and nothing is
installed into it.
"""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

VENV = Path(__file__).resolve().parent.parent / ".venv"

# Runs in the Python that is in question. The requirements are `name`, `name>=1.2` or `name==1.2`.
LIST_MISSING = r"""
import importlib.metadata, re, shutil, subprocess, sys

def installed(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        if name in ("cmake", "ninja") and shutil.which(name):
            return subprocess.run([name, "--version"], capture_output=True, text=True).stdout

def release(text):
    return [int(part) for part in re.search(r"\d+(\.\d+)*", text)[0].split(".")]

for requirement in sys.argv[1:]:
    name, relation, wanted = re.fullmatch(r"([\w-]+)(>=|==)?(.*)", requirement).groups()
    found = installed(name)
    if not found or (relation and release(found) < release(wanted)) or (
        relation == "==" and release(found)[: len(release(wanted))] != release(wanted)
    ):
        print(requirement)
"""


def missing(python: Path, requirements: list[str]) -> list[str]:
    return subprocess.check_output([python, "-c", LIST_MISSING, *requirements], text=True).split()


def create_venv() -> None:
    venv.create(VENV, with_pip=True, symlinks=True, clear=True)
    # Not system_site_packages, which looks past a virtual environment to its base.
    inherited = [*site.getsitepackages(), site.getusersitepackages()]
    lines = [
        f"import site; site.addsitedir({path!r})\n" for path in inherited if os.path.isdir(path)
    ]
    (next(VENV.glob("lib/python*/site-packages")) / "inherited.pth").write_text("".join(lines))
    (VENV / "made-from").write_text(sys.prefix)


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"torch_ops needs Python 3.10 or later, got {sys.version.split()[0]}.")
    python, requirements = Path(sys.executable), sys.argv[1:]
    origin = VENV / "made-from"
    # Once there is a .venv it stays in use, or the build would flip between two Pythons.
    if origin.exists() and origin.read_text() == sys.prefix:
        python = VENV / "bin/python"
    elif missing(python, requirements) and Path(sys.prefix) != VENV:
        if VENV.exists() and not origin.exists() and any(VENV.iterdir()):
            sys.exit(f"{VENV} was not made by this script. Activate it or remove it.")
        try:
            create_venv()
        except BaseException:
            shutil.rmtree(VENV, ignore_errors=True)  # Half of one would pass for someone else's.
            raise
        python = VENV / "bin/python"
    if absent := missing(python, requirements):
        print(f"Installing {' '.join(absent)} into {VENV}", file=sys.stderr)
        if subprocess.call([python, "-m", "pip", "install", "-q", *absent], stdout=sys.stderr):
            sys.exit(f"Could not install {' '.join(absent)}.")
    print(python)


if __name__ == "__main__":
    main()
