-- What every script starts with: its named arguments, and the one clock that all processes share.

-- The most items that one call works through, so that no script holds Redis for long.
local CHUNK = 500
local IDEMPOTENCY_TTL_S = 86400

-- Set anew for each call. No key's value may outlast one: a server's databases share the library.
local call, args, clock, now, specs

local function begin(packed_args)
  call, args, specs = redis.call, cmsgpack.unpack(packed_args), {}
  clock = call('TIME')
  now = clock[1] + clock[2] / 1e6
end

local function due_by_now(schedule, limit)
  return call('ZRANGE', schedule, '-inf', now, 'BYSCORE', 'LIMIT', 0, limit)
end

local function spec_of(model)
  if specs[model] == nil then
    local spec = call('HGET', key.models, model)
    specs[model] = spec and cjson.decode(spec)
  end
  return specs[model]
end

local function info_field(info, label)
  local _, label_end = info:find(label, 1, true)
  return tonumber(info:match('%d+', label_end))
end

-- The share of Redis's memory that is in use, and the bytes that it is a share of.
local function memory_in_use()
  local info = call('INFO', 'memory')
  local limit = info_field(info, '\nmaxmemory:')
  if limit == 0 then limit = info_field(info, '\ntotal_system_memory:') end
  return info_field(info, '\nused_memory:') / limit, limit
end
