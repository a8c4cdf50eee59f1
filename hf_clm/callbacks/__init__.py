"""One callback to a file. Each also works on a stock Trainer."""
