"""Background duties that need no model. Any number of keepers may run at once."""
