"""The Python client. Its logic is asynchronous, and `Client` runs that on a thread."""
