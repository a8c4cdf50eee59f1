"""The copy of a run that `mirror_to` keeps elsewhere: sending it, and continuing from it."""
