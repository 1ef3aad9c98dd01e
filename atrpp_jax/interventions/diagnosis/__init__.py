"""Why a model fails, as the repair that mends its errors, and how it tracks a machine's state."""
