"""A copy of all the code and settings of a launch, so that no later edit reaches its jobs.

__main__.py              makes `python SNAPSHOT run ...` work
atrpp_jax/ experiments/  this very release, with any edits
submitted.py             the config to run
frozen.pickle            its settings
files/                   the user's files, each at its own absolute path below this folder
"""

from __future__ import annotations

import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

import atrpp_jax
import experiments
from atrpp_jax import storage
from atrpp_jax.errors import bad_value
from experiments.config_files import ConfigFile
from launch.imports import Needs, Seen, needs_of

CONFIG = "submitted.py"

_MOST_BYTES = 2**28
_SOURCE_FILES = ("*.py", "*.pyi", "templates/*")  # lazy-loader reads `__init__.pyi` on import.
_MAIN = b"from atrpp_jax.__main__ import main\n\nmain()\n"


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """It is held in memory, until a back end writes it somewhere."""

    config: ConfigFile
    contents: dict[str, bytes]  # By path within the snapshot.
    needs: Needs

    @property
    def name(self) -> str:
        """Equal only for equal contents."""
        checksums = [f"{path} {storage.checksum(data)}" for path, data in self.contents.items()]
        return f"snapshot-{storage.checksum(repr(sorted(checksums)).encode())[:12]}"

    def check(self, from_copied_folder: bool) -> None:
        """Loads a user's config from the copy, in another process, as the jobs will."""
        if self.config.is_shipped:
            return
        with tempfile.TemporaryDirectory() as scratch:
            storage.write_folder(epath.Path(scratch), self.contents)
            (copied_folder := Path(scratch, place_of(Path.cwd()))).mkdir(
                parents=True, exist_ok=True
            )
            loaded = subprocess.run(
                [sys.executable, scratch, "run", f"--config={scratch}/{CONFIG}", "--print_config"],
                cwd=copied_folder if from_copied_folder else None,
                env={**os.environ, "JAX_PLATFORMS": "cpu"},
                capture_output=True,
                text=True,
            )
        if loaded.returncode:
            cause = loaded.stderr.strip().rpartition("\n")[2].replace(f"{scratch}/files", "")
            remedy = "keep the files that it reads in its own folder or the current one, unhidden"
            problem = f"the copy that the jobs get does not load ({cause}); {remedy}"
            raise bad_value("config", str(self.config.path), problem)


def take(config: ConfigFile, settings: Mapping[str, Any], seen: Seen) -> Snapshot:
    """Of a config that has been loaded, while `imports.watching` gave `seen`."""
    needs = needs_of(config.path, seen)
    if sum(file.stat().st_size for file in needs.files) > _MOST_BYTES:
        largest = max(needs.files, key=lambda file: file.stat().st_size)
        remedy = f"it reads over {_MOST_BYTES >> 20} MB, most in {largest}; move that elsewhere"
        raise bad_value("config", str(config.path), remedy)
    frozen = {
        "settings": settings,
        "is_shipped": config.is_shipped,
        "source": config.source(None if config.is_shipped else place_of(config.path)),
        "own_modules": {name: place_of(folder) for name, folder in needs.own_modules.items()},
    }
    contents = {
        "__main__.py": _MAIN,
        CONFIG: Path(__file__).with_name(CONFIG).read_bytes(),
        "frozen.pickle": pickle.dumps(frozen),
        **{place_of(file): file.read_bytes() for file in needs.files},
    }
    for package in (atrpp_jax, experiments):
        folder = Path(package.__path__[0])
        for pattern in _SOURCE_FILES:
            for file in folder.rglob(pattern):
                contents[str(file.relative_to(folder.parent))] = file.read_bytes()
    return Snapshot(config, contents, needs)


def place_of(path: Path) -> str:
    """Where the copy of a user's file or folder is, within a snapshot."""
    return str("files" / path.relative_to(path.anchor))
