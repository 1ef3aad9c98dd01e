"""The profile, which scores a mixer on several abilities, and the entries that it stands beside."""
