"""The leaderboards: their fixed protocols, their entries and their pages."""
