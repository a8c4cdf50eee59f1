"""The run folder: writing to it atomically, and choosing where to continue."""
