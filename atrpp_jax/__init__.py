"""Causal signatures of sequence architectures on reasoning tasks.

The public API is the names in `__init__.pyi`. All other modules may change.
"""

import lazy_loader

__version__ = "0.2.0"

# Each name is imported on first use, so that a command pays only for what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
