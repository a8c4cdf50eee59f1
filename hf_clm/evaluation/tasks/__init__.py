"""Task scores, by lm-evaluation-harness, which is optional.

`finding`, `grading`, `isolation`, `responding` and `slips` import it, so only a run with tasks imports them.
"""
