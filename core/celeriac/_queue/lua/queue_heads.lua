-- Lists the first jobs of every queue, stock clients' messages among them. It changes nothing.
-- args: each (the most from one queue), total (shared among the queues)
-- Returns [id, model, ...].

-- A message must be parsed for its id, so large ones end the search early.
local bytes_left = 262144

local queues, heads = {}, {}
for _, model in ipairs(call('HKEYS', key.specs)) do
  for level = HIGH, filled_lists(model) > 0 and LOWEST or 0 do
    if depth(model, level) > 0 then table.insert(queues, { model, level }) end
  end
end

local function add(id, model)
  table.insert(heads, id)
  table.insert(heads, model)
end

local limit = math.min(args.each, math.ceil(args.total / math.max(#queues, 1)))
for _, queue in ipairs(queues) do
  local model, level = unpack(queue)
  local order = key.order(model, level)
  for _, id in ipairs(call('ZRANGE', order, 0, limit - 1)) do add(id, model) end
  local has_messages = depth(model, level) > call('ZCARD', order)
  for i = 1, has_messages and math.min(limit, depth(model, level)) or 0 do
    if bytes_left < 0 then break end
    local item = call('LINDEX', key.list(model, level), -i)
    local id = item ~= PLACEHOLDER and id_of(item)
    if id then add(id, model) end
    bytes_left = bytes_left - #item
  end
end
return heads
