"""The command line and the one-machine supervisor."""
