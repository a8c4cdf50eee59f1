"""From stored tokens to samples, their order, and batches."""
