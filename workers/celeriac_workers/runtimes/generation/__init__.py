"""Text generation with continuous batching, for models with and without an encoder.

A step reads from top to bottom in `engine`: the `scheduler` picks the tokens to read and their
slots in the `cache`, a network computes their logits, and the `sampler` extends each job's
`search`. For a `text_job`, `codec` turns requests into tokens and tokens into outputs. `loading`
puts these together, or gives the `fallback` for a model that only transformers' `generate` can run.
"""
