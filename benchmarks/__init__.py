"""Measurements that the docs quote. Run one at a time, on an idle machine."""
