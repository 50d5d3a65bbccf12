-- Adds, updates and removes models. Upkeep fails a removed model's waiting jobs.
-- args: specs = {name: JSON}, signatures = {name: JSON}, removed = [names], only_missing

for name, spec in pairs(args.specs) do
  call(args.only_missing and 'HSETNX' or 'HSET', key.specs, name, spec)
  call('SREM', key.removed, name)
end
for name, signature in pairs(args.signatures) do call('HSET', key.signatures, name, signature) end
for _, name in ipairs(args.removed) do
  if call('HDEL', key.specs, name) == 1 then call('SADD', key.removed, name) end
  call('HDEL', key.signatures, name)
end
call('PUBLISH', key.cluster_changed, '')
