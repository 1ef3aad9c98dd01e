"""The leaderboard of frontiers: its entries, their validation, their tiers and the page."""
