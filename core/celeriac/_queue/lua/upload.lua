-- Appends a part to a large value. The script that it is meant for moves it to its place.
-- args: name, is_first, input_bytes? (for a job's payload); blobs: the part
-- Returns the value's length so far, or nil if Redis is too full to begin it.

if args.is_first and args.input_bytes and not has_memory_for(args.input_bytes, MEMORY_LIMIT) then
  return
end
if args.is_first and not args.input_bytes and is_full() then return end
local length = call('APPEND', key.upload(args.name), blobs[2])
call('EXPIRE', key.upload(args.name), 60)
memory.used = memory.used + #blobs[2]
return length
