"""What the transformer runtimes share: loading, reading text, checking params, encoding."""
