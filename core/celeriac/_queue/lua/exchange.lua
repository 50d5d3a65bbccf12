-- A replica's round trip: settles the jobs that it has finished, then claims more.
-- args: replica, jobs? = [Settlement], logs?, reports?, are_large?, busy?; blobs: the jobs' entries
--       and to claim: model, epoch, room, holding, nested_room?, is_in_call?,
--       others? = [models to report work for]
-- Returns nil if nothing was done and the call must be repeated, or {jobs that it has lost, jobs
--   that ended elsewhere, whether more wait, another model with work, the token, the jobs taken,
--   running jobs that have got a reader, whether high jobs wait beside a busy replica}.

local replica, model, taken = args.replica, args.model, {}

local lost = settle(replica, args.jobs or NONE, args.logs, args.are_large)
if not lost or not model then return lost and { lost } end

-- An earlier epoch's call was given up on, and has arrived after the recovery from that.
local epoch, dropped, streamed, stopping =
  unpack(call('HMGET', key.lease(replica), 'epoch', 'dropped', 'streamed', 'stopping'))
if not epoch or args.epoch < tonumber(epoch) then
  return { lost, false, 0, false, false, taken, false, 0 }
end
if dropped or streamed then call('HDEL', key.lease(replica), 'dropped', 'streamed') end
if stopping and not args.is_in_call then
  call('HDEL', key.lease(replica), 'stopping')
  count_all_stopped(stopping, replica)
end

local filled = filled_lists(model)
if filled > 0 and is_paused(model) then filled = 0 end -- The replica then idles, as with no jobs.
if filled > 0 and (args.room > 0 or args.nested_room) then
  if args.room > 0 then claim(taken, model, args.room, args.holding, filled > 1) end
  if args.nested_room then claim_nested(taken, model, args.nested_room) end
  filled = filled_lists(model)
end
if filled == 0 then
  write('UNLINK', false, key.wakeup(model))
elseif taken[1] then
  wake_replica(model)
end

local token = taken[1] and start_running(taken, model, replica, args.holding)
local other = args.others and woken_among(args.others)
local has_high = filled > 0 and args.holding > 0 and call('EXISTS', key.list(model, HIGH)) or 0
return { lost, dropped, filled, other or false, token or false, taken, streamed, has_high }
