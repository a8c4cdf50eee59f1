"""Files of token ids that other tools have written, read where they lie."""
