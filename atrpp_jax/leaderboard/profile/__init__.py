"""The profile: a score for each of several abilities, in place of one ranking."""
