"""Shows an error in a user's code by the frames that they wrote."""

from __future__ import annotations

import sysconfig
import traceback
from pathlib import Path

_MOST_MESSAGE_LINES = 8
_ROOT = Path(__file__).parents[1]
_OURS = [_ROOT / name for name in ("atrpp_jax", "experiments", "launch")]
_LIBRARIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Those of the error's frames that are in neither this project nor an installed library."""
    return [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame)]


def traceback_text(error: BaseException) -> str:
    """The user's frames, and any of ours that they called. The whole of it if they have none."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [index for index, frame in enumerate(frames) if _is_users(frame)]
    if not own and not isinstance(error, SyntaxError):
        return "".join(traceback.format_exception(error))
    shown = [frames[index] for index in own]
    if own:
        shown += [frame for frame in frames[own[-1] :] if _is_under(frame.filename, _OURS)]
    # JAX's messages can go on to print the whole traced program.
    message = "".join(traceback.format_exception_only(error)).splitlines(keepends=True)
    if len(message) > _MOST_MESSAGE_LINES:
        message[_MOST_MESSAGE_LINES:] = ["...\n"]
    lines = [*traceback.format_list(shown), *message]
    return "".join(["Traceback (most recent call last):\n", *lines])


def is_users_file(filename: str) -> bool:
    """Whether it is in neither this project nor an installed library."""
    is_generated = filename.startswith(("<frozen", "<string"))
    is_compiled = filename.endswith(".pyx")  # NumPy's generators give paths within its sources.
    return not (is_generated or is_compiled) and not _is_under(filename, [*_OURS, *_LIBRARIES])


def _is_users(frame: traceback.FrameSummary) -> bool:
    return is_users_file(frame.filename)


def _is_under(filename: str, folders: list[Path]) -> bool:
    return any(Path(filename).is_relative_to(folder) for folder in folders)
