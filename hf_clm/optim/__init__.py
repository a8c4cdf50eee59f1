"""Optimizers: Muon, clipping, describing one in words, and trying one on a stand-in before the weights load."""
