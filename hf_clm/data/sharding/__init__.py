"""Preparing one corpus on any number of workers, which share nothing but its folder."""
