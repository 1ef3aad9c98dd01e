"""Four tasks that each ask for one ability of a mixer, and that one layer can learn."""
