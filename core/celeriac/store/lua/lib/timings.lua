-- The histograms of succeeded jobs. Adding one job to them takes nine writes, and adding a hundred
-- takes few more, so jobs' timings wait in a list until there are enough or someone reads them.

local TIMINGS_AT_ONCE = 128
local BUCKETS_PER_LOG = 4 / 0.6931471805599453 -- Four to each doubling.

-- Bucket n of a histogram ends at 2^(n/4). Times are in milliseconds, and sums in thousandths.
local function observe(tally, histogram, value)
  local bucket = value <= 1 and 0 or math.log(value) * BUCKETS_PER_LOG + 0.999999
  add(tally, string.format('%s:%d', histogram, bucket), 1)
  if value > 0 then add(tally, histogram .. ':sum', value * 1000) end
end

-- Call it before reading or deleting a tally.
local function tally_timings()
  for _, packed in ipairs(call('LPOP', key.timings, TIMINGS_AT_ONCE) or {}) do
    local model, queue_s, run_s, batch_size = cmsgpack.unpack(packed)
    local tally = increments_of(key.tally(model))
    add(tally, 'ended:succeeded', 1)
    observe(tally, 'queue', queue_s * 1000)
    observe(tally, 'run', run_s * 1000)
    observe(tally, 'latency', (queue_s + run_s) * 1000)
    observe(tally, 'batch', batch_size)
  end
  send_increments()
end

local function count_outcome(job)
  if job.status ~= 'succeeded' then return count(job.model, 'ended:' .. job.status) end
  local queue_s, run_s = job.started_at - job.created_at, now - job.started_at
  local packed = cmsgpack.pack(job.model, queue_s, run_s, job.batch_size)
  if call('RPUSH', key.timings, packed) >= TIMINGS_AT_ONCE then tally_timings() end
end
