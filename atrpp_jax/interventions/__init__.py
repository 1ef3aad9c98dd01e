"""Activation patching, and what is measured with it.

`taps` finds a model's arrays and their token axes, `sites` names some of them, and `patcher` runs
the model with them replaced. `patches` does that for pairs of examples. `general` so patches one
site in every layer, and `cone` gives the same numbers faster. `signature`, `certificate` and
`inspector` are built on those.
"""
