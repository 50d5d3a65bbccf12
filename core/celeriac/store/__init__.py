"""Everything that Celeriac keeps in Redis. Each change of state is one atomic script in `lua/`.

The modules here build `Call`s and decode their replies; `Store` and `AsyncStore` run them.
`lua/lib/keys.lua` explains every key.
"""
