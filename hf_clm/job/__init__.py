"""All that happens around training: preparing, the plan, the records, resuming and recovery."""
