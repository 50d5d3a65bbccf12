-- What a script gathers job by job, and sends once as it ends.

-- A longer entry is announced by its id alone, to spare the subscribers' output buffers.
local MAX_WAKE_BYTES = 16384

local wakes, increments = {}, {}

-- A table of amounts, by field, that will be added to a hash.
local function increments_of(hash)
  local amounts = increments[hash]
  if not amounts then
    amounts = {}
    increments[hash] = amounts
  end
  return amounts
end

local function add(amounts, field, amount)
  amounts[field] = (amounts[field] or 0) + amount
end

local function count(model, field, amount)
  add(increments_of(key.tally(model)), field, amount or 1)
end

local function wake(listener, id, entry)
  local lines = wakes[listener] or {}
  wakes[listener], lines[#lines + 1] = lines, id .. ' ' .. (#entry <= MAX_WAKE_BYTES and entry or '')
end

local function send_wakes()
  local lines_by_listener = wakes
  wakes = {}
  for listener, lines in pairs(lines_by_listener) do
    call('PUBLISH', key.wake(listener), table.concat(lines, '\n'))
  end
end

local function send_increments()
  local amounts_by_hash = increments
  increments = {}
  for hash, amounts in pairs(amounts_by_hash) do
    for field, amount in pairs(amounts) do
      call('HINCRBY', hash, field, string.format('%d', math.floor(amount + 0.5)))
    end
  end
end

-- Redis rolls nothing back, so what a script did before an error must be counted too.
local function run(script, packed_args)
  begin(packed_args)
  local has_worked, value = pcall(script)
  send_wakes()
  send_increments()
  if not has_worked then error(value, 0) end
  return value
end
