-- Runs the operation. A record of an earlier format is migrated before any operation reads it.

if args.id then migrate_job_of_task(args.id) end
local response, blobs = operations.OPERATION()
return { cjson.encode(response or false), unpack(blobs or {}) }
