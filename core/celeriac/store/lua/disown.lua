-- Takes back the jobs that a live replica doesn't know it holds, because a claim's reply was lost.
-- args: replica, known = [ids]

local known = {}
for _, id in ipairs(args.known) do known[id] = true end
hand_back(args.replica, known)
