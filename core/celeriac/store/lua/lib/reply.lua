-- What a script gathers as it goes and sends once. One that uses it ends with `return reply(...)`.

-- A longer entry is announced by its id alone, to spare the subscribers' output buffers.
local MAX_WAKE_BYTES = 16384

local PER_LOG = 4 / math.log(2)

local wakes, tallies = {}, {}

local function wake(listener, id, entry)
  wakes[listener] = wakes[listener] or {}
  table.insert(wakes[listener], id .. ' ' .. (#entry <= MAX_WAKE_BYTES and entry or ''))
end

local function count(model, field, amount)
  local tally = tallies[model] or {}
  tallies[model], tally[field] = tally, (tally[field] or 0) + (amount or 1)
end

-- Bucket n of a histogram ends at 2^(n/4). Times are in milliseconds, and sums in thousandths.
local function observe(model, histogram, value)
  local bucket = value <= 1 and 0 or math.log(value) * PER_LOG + 0.999999
  count(model, string.format('%s:%d', histogram, bucket))
  count(model, histogram .. ':sum', math.max(0, value) * 1000)
end

local function reply(value)
  for listener, lines in pairs(wakes) do
    call('PUBLISH', key.wake(listener), table.concat(lines, '\n'))
  end
  for model, tally in pairs(tallies) do
    for field, amount in pairs(tally) do
      call('HINCRBY', key.tally(model), field, string.format('%d', amount + 0.5))
    end
  end
  return value
end
