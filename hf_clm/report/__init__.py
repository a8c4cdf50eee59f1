"""Runs as their folders show them: the table of `hf-clm status`, and the HTML page. Nothing here imports torch."""
