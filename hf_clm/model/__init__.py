"""Loading or initialising a model and its tokenizer, and exporting them."""
