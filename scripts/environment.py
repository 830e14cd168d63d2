"""Prints the path of a Python that has what a checkout needs, installing what is missing.

The arguments are extras of pyproject.toml, such as `test`, or further requirements. The Python that
runs this is used as it is if it has them all, which needs no network. Otherwise they go into .venv,
which also sees this Python's packages, so its PyTorch is kept and nothing is installed into it.
"""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    from pip._vendor import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"


def requirements_for(arguments: list[str]) -> list[str]:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = settings["project"]["optional-dependencies"]
    return [
        *settings["build-system"]["requires"],
        *settings["project"]["dependencies"],
        *(each for name in ["checkout", *arguments] for each in extras.get(name, [name])),
    ]


def has_all(python: Path, requirements: list[str]) -> bool:
    # With a report, pip also answers for a Python that the system manages.
    offline = ["--dry-run", "--report", os.devnull, "--no-index", "--no-deps"]
    command = [str(python), "-m", "pip", "install", *offline, *requirements]
    return subprocess.run(command, capture_output=True).returncode == 0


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
    requirements, origin = requirements_for(sys.argv[1:]), VENV / "made-from"
    # Once there is a .venv it stays in use, or the build would flip between two Pythons.
    is_ours = Path(sys.prefix) == VENV or (origin.exists() and origin.read_text() == sys.prefix)
    if not is_ours:
        if has_all(Path(sys.executable), requirements):
            print(sys.executable)
            return
        if VENV.exists() and not origin.exists() and any(VENV.iterdir()):
            sys.exit(f"{VENV} was not made by this script. Activate it or remove it.")
        print(f"Installing what this Python lacks into {VENV}", file=sys.stderr)
        try:
            create_venv()
        except BaseException:
            shutil.rmtree(VENV, ignore_errors=True)  # Half of one would pass for someone else's.
            raise
    python = VENV / "bin/python"
    # Byte-compiling all of PyTorch takes longer than unpacking it.
    install = ["install", "-q", "--no-compile", "--disable-pip-version-check", *requirements]
    if subprocess.call([python, "-m", "pip", *install], stdout=sys.stderr):
        sys.exit(f"pip could not install the requirements into {VENV}.")
    print(python)


if __name__ == "__main__":
    main()
