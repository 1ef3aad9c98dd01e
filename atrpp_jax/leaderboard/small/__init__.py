"""The leaderboard: entries as JSON under a fixed protocol, their validation, and the page."""

from atrpp_jax.leaderboard.small.entry import make_entry
from atrpp_jax.leaderboard.small.page import render_page
from atrpp_jax.leaderboard.small.scoring import FINGERPRINT, FORMAT_VERSION, Entry
from atrpp_jax.leaderboard.small.validation import validate

__all__ = ["FINGERPRINT", "FORMAT_VERSION", "Entry", "make_entry", "render_page", "validate"]
