-- Ends the lease of a replica that has exited, and takes its jobs back.
-- args: replica, blame? = {code, message}, culprit?
-- Returns the records of the jobs that failed for it.

return release(args.replica, args.blame, args.culprit)
