"""From rows to tokens, and the token store that keeps them."""
