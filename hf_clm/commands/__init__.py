"""The commands besides `train`. Each has `command(argv)`, which returns the exit status."""
