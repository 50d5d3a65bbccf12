-- Stores the copy of the API keys. As a script, it is written even when Redis's memory is full.
-- blobs: the keys as JSON

call('SET', key.api_keys, blobs[2])
