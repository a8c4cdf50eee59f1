"""The tuned path: its parts, the start-up check that each must pass, and the memory that a run needs."""
