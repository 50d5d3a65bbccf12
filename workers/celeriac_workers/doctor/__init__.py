"""What `celeriac doctor` prints, and a worker logs as it starts."""
