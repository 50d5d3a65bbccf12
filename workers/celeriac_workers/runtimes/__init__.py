"""Adapters from model libraries to the two shapes of `base`."""
