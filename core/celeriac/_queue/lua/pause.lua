-- Stops or restarts the claiming of a model's jobs.
-- args: model, is_paused
-- Returns whether the model is known.

if not is_registered(args.model) then return 0 end
totals_of(args.model, true)[PAUSED] = args.is_paused and 1 or 0
call(args.is_paused and 'SADD' or 'SREM', key.paused, args.model)
if filled_lists(args.model) > 0 then wake_replica(args.model) end
call('PUBLISH', key.cluster_changed, '')
return 1
