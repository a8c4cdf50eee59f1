"""The tuned path: its speed-ups, the start-up check of each, and the memory that a run needs."""
