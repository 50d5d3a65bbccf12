-- Stores the copy of the API keys. As a script, it is written even when Redis's memory is full.
-- args: keys (JSON)

call('SET', key.api_keys, args.keys)
