"""What formats 1 and 2 stored of models, in today's terms."""

from __future__ import annotations

from typing import Any


def update(config: dict[str, Any], record: dict[str, Any]) -> None:
    """Changes a stored config in place. `record` is its trial's, and may be empty."""
