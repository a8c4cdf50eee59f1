"""A prepared corpus: documents in a folder of their own, with all that a run needs to train on them."""
