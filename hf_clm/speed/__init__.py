"""The tuned path: the head loss, attention without masks, merged passes and compilation."""
