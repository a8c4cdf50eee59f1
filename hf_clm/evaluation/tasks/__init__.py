"""Task scores, by lm-evaluation-harness, which is optional.

`finding`, `grading`, `isolation` and `responding` import it, so they are imported only where a run has tasks.
"""
