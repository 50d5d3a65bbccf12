"""Submitting jobs and waiting for them from an event loop, as gateways and pipelines do."""
