"""Transformers as a few fused operations of a backend, built from a stock model's weights.

`blocks`, `encoder` and `decoder` are the parts that all share, and each family has a file that
finds them in its models. `choice` uses a network only if it agrees with the stock model.
"""
