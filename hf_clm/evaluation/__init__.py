"""Scoring a model, and the metrics."""
