-- Migrates records of format version 1, whose tasks waited in the zsets ready:QUEUE and had no messages.

local RENAMED_FIELDS = { lane = 'queue', lost = 'lost_count', again = 'is_retry' }

local function migrate_task(id)
  for old_name, new_name in pairs(RENAMED_FIELDS) do
    local value = get_field(id, old_name)
    if value then set_fields(id, new_name, value) end
    delete_fields(id, old_name)
  end
  set_fields(id, 'version', FORMAT_VERSION)
  for _, key in ipairs({ 'leases', 'ready:small', 'ready:large' }) do call('ZREM', PREFIX .. key, id) end
end

local function get_file_size(blob) return type(blob) == 'table' and blob.place == 'files' and blob.size or 0 end

local function index_migrated_job(record)
  local inputs, outcome = cjson.decode(record.spec).inputs, cjson.decode(record.outcome or '{}')
  set_fields(record.id, 'name', inputs[1].name)
  add_to_index(record.id, 'name:' .. inputs[1].name)
  for _, input in ipairs(inputs) do add_file_bytes(record.id, get_file_size(input.blob)) end
  for _, blob in pairs(outcome.outputs or {}) do add_file_bytes(record.id, get_file_size(blob)) end
  if outcome.counters then
    local is_complete = (outcome.counters.peak_overflow or 0) + (outcome.counters.cluster_overflow or 0) == 0
    add_to_index(record.id, 'complete:' .. tostring(is_complete))
  end
end

-- Does nothing unless the job has version 1. The intermediate results of parts have changed their format,
-- so an unfinished job starts again from its input. An unfinished follow-up starts when it is next requested.
local function migrate_job(job_id)
  if get_field(job_id, 'version') ~= '1' then return end
  bypass_memory_limit()
  local record = get_record(job_id)
  for _, id in ipairs(list_child_tasks(job_id)) do
    migrate_task(id)
    if is_live(record.state) or is_live(get_field(id, 'state')) then
      delete_task(id)
      call('SREM', PREFIX .. 'tasks:' .. job_id, id)
    end
  end
  migrate_task(job_id)
  index_migrated_job(record)
  if is_live(record.state) then
    delete_fields(job_id, 'parts', 'pending', 'split_lease', 'progress')
    if record.state == 'running' then set_fields(job_id, 'is_retry', 1) end
    set_state(job_id, 'queued')
    enqueue_task(job_id, record.lane, true)
  end
end

local function migrate_job_of_task(id) migrate_job(id:match('^[^.]*')) end

-- Migrates a batch of jobs with serial numbers below `before`. Newest first, each to the front of its queue,
-- restores their order. Returns the next `before`, or false once the oldest job has been migrated.
function operations.migrate()
  local oldest_id = call('ZRANGE', PREFIX .. 'jobs', 0, 0)[1]
  if not oldest_id or args.before == '+inf' and get_field(oldest_id, 'version') ~= '1' then return false end
  call('DEL', PREFIX .. 'celery', PREFIX .. 'doorbell')
  local ids = call('ZREVRANGEBYSCORE', PREFIX .. 'jobs', '(' .. args.before, '-inf', 'LIMIT', 0, BATCH_SIZE)
  for _, id in ipairs(ids) do migrate_job(id) end
  return #ids == BATCH_SIZE and get_field(ids[#ids], 'number')
end

-- During a rolling upgrade, an API of the earlier release may still accept jobs after the migration.
local function migrate_late_jobs()
  for _, queue in ipairs(QUEUES) do
    for _, id in ipairs(call('ZREVRANGE', PREFIX .. 'ready:' .. queue, 0, BATCH_SIZE)) do
      migrate_job_of_task(id)
    end
  end
end
