"""Sources → rows → documents → token store → samples → order → batches."""
