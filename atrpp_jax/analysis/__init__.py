"""Reads stored results, and turns them into tables, plots and a report."""
