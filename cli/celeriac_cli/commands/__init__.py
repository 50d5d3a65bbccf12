"""One module per family of commands. Heavy imports wait inside them, so that `--help` is quick."""
