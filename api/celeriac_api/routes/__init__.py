"""The routes of Celeriac's own interface."""
