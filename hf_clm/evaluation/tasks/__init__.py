"""Task scores, by lm-evaluation-harness. `finding`, `grading` and `responding` import that optional package."""
