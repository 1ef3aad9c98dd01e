"""Finite automata: their tables, their algebra, parallel simulations, and the task."""
