-- What every script runs in: its arguments, Redis's clock, and writes that are sent in bulk.

-- The most items that one call of upkeep works through, so that no script holds Redis for long.
local CHUNK = 500
local MAX_WORDS = 4000 -- Lua can unpack about twice as many.
local MAX_WRITES = 32
local IDEMPOTENCY_TTL_S = 86400

-- Set anew for each call. No key's value may outlast one: a server's databases share the library.
local call, args, blobs, now
-- Most of a script's time goes in allocating, so these tables are emptied and used again.
local cache, finalizers, writes, write_count = {}, {}, {}, 0

local function flush()
  for i = 1, write_count do
    local words = writes[i]
    if words[1] == 'PUBLISH' then
      call('PUBLISH', words[2], table.concat(words, '\n', 3, words.count))
    else
      call(unpack(words, 1, words.count))
    end
    for n = 1, words.count do words[n] = false end
  end
  write_count = 0
end

-- Adds one or two arguments to a variadic command that the next `flush` sends, so that a batch of
-- jobs costs the commands of one. `name` is the command's key, or false for MSET and UNLINK.
-- What is published on one channel goes out as the lines of one message.
local function write(command, name, first, second)
  local words
  for i = 1, write_count do
    if writes[i].name == name and writes[i][1] == command then words = writes[i] break end
  end
  if not words or words.count > MAX_WORDS then
    if words or write_count == MAX_WRITES then flush() end
    write_count = write_count + 1
    words = writes[write_count] or {}
    writes[write_count], words.name, words.count = words, name, name and 2 or 1
    words[1], words[2] = command, name
  end
  local count = words.count + 1
  words[count], words[count + 1] = first, second or false
  words.count = second and count + 1 or count
end

-- MGET, or HMGET of the hash `name`, for any number of keys.
local function get_all(keys, name)
  if #keys > MAX_WORDS then
    local values, rest = get_all({ unpack(keys, 1, MAX_WORDS) }, name), {}
    for i = MAX_WORDS + 1, #keys do rest[i - MAX_WORDS] = keys[i] end
    for i, value in ipairs(get_all(rest, name)) do values[MAX_WORDS + i] = value end
    return values
  end
  if not keys[1] then return {} end
  return name and call('HMGET', name, unpack(keys)) or call('MGET', unpack(keys))
end

-- A table that lasts for this call. `finalize(table, name)` runs once, as the script ends.
local function gathered(name, finalize)
  cache[name], finalizers[name] = cache[name] or {}, finalize
  return cache[name]
end

local function integer(number) return string.format('%d', number) end

local function due_by_now(schedule, limit)
  return call('ZRANGE', schedule, '-inf', now, 'BYSCORE', 'LIMIT', 0, limit)
end

-- INFO costs as much as the rest of a job, so a reading serves for a moment. Scripts add what they
-- write to `memory.used` meanwhile.
local MEMORY_FRESH_S = 0.05
local memory = { at = 0, used = 0 }

local function memory_share(max_age_s)
  if not max_age_s or math.abs(now - memory.at) > max_age_s then
    local info = call('INFO', 'memory')
    memory.at, memory.used = now, tonumber(info:match('\nused_memory:(%d+)')) or 0
    memory.limit = tonumber(info:match('\nmaxmemory:([1-9]%d*)')
      or info:match('\ntotal_system_memory:([1-9]%d*)')) or math.huge
  end
  return memory.used / memory.limit
end

local function has_memory_for(bytes, ceiling)
  return memory_share(MEMORY_FRESH_S) + bytes / memory.limit <= ceiling
    or memory_share() + bytes / memory.limit <= ceiling
end

-- argv[1] has the named arguments. The others are opaque: blobs[i + 1] goes with the i-th item.
local function run(script, argv)
  call, args, blobs = redis.call, cmsgpack.unpack(argv[1]), argv
  write_count = 0
  for name in pairs(cache) do cache[name], finalizers[name] = nil, nil end
  local clock = call('TIME')
  now = clock[1] + clock[2] / 1e6
  local reply = script()
  for name, finalize in pairs(finalizers) do finalize(cache[name], name) end
  flush()
  blobs = nil
  return { clock, reply or false }
end
