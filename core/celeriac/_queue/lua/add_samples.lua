-- Adds samples that Python has summed up to the counters, unless another process was first.
-- args: added (the count that was read with them), count, increments = {model: {field: amount}}
-- Returns {the count of samples ever added, the next samples}.

local added = tonumber(call('GET', key.samples_added)) or 0
if args.count > 0 and args.added == added then
  call('LTRIM', key.samples, args.count, -1)
  added = call('INCRBY', key.samples_added, args.count)
  for model, amounts in pairs(args.increments) do
    for field, amount in pairs(call('HEXISTS', key.specs, model) == 1 and amounts or {}) do
      call('HINCRBY', key.counters(model), field, integer(amount))
    end
  end
end
return { added, call('LRANGE', key.samples, 0, CHUNK - 1) }
