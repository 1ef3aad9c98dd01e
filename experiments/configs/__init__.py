"""Shipped configs. Each module has a `get_config`."""
