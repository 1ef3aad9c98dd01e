"""One backbone, and one file for each sequence mixer."""
