-- Reads the records of the jobs that some replicas hold.
-- args: replicas

local records = {}
for _, replica in ipairs(args.replicas) do
  for _, id in ipairs(call('HKEYS', key.held(replica))) do
    table.insert(records, call('GET', key.job(id)))
  end
end
return records
