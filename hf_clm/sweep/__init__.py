"""Many runs from one file: `hf_clm/sweep/sweep.py` has the whole course of it."""
