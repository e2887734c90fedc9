-- The operations of the API: uploads, submission, queries, cancellation and expiry.

local STATES = { 'queued', 'running', 'succeeded', 'failed', 'cancelled' }
local LATENCY_EDGES_S = { 0.005, 0.02, 0.1, 0.5, 2, 10, 60, 300, 1800 }

local function end_upload(id)
  call('ZREM', PREFIX .. 'uploads', id)
  call('HDEL', PREFIX .. 'upload-bytes', id)
end

local function delete_blobs(job_id)
  end_upload(job_id)
  call('UNLINK', PREFIX .. 'data:' .. job_id)
  call('SADD', PREFIX .. 'garbage', job_id)
end

local function delete_job(job_id)
  bypass_memory_limit()
  migrate_job(job_id)
  local record = get_record(job_id)
  for _, id in ipairs(list_child_tasks(job_id)) do delete_task(id) end
  local indexes = { record.state, 'name:' .. record.name, 'complete:true', 'complete:false' }
  for _, tag in ipairs(cjson.decode(record.tags or '[]')) do table.insert(indexes, 'tag:' .. tag) end
  for _, index in ipairs(indexes) do call('ZREM', PREFIX .. 'jobs:' .. index, job_id) end
  for _, key in ipairs({ 'jobs', 'expiry' }) do call('ZREM', PREFIX .. key, job_id) end
  if record.key then call('DEL', PREFIX .. 'key:' .. record.key) end
  if record.file_bytes then increment_total('file_bytes', 0 - record.file_bytes) end
  call('DEL', PREFIX .. 'task:' .. job_id, PREFIX .. 'tasks:' .. job_id)
  delete_blobs(job_id)
end

function operations.read_task()
  return attach_small_blobs(get_record(args.id), args.with_outputs and 'small_outputs')
end

-- One index takes O(log n + limit). Several take one pass over the smallest, which `total` needs.
function operations.list_jobs()
  local keys = { PREFIX .. 'jobs' }
  for i, index in ipairs(args.indexes) do keys[i] = PREFIX .. 'jobs:' .. index end
  table.sort(keys, function(first, second) return call('ZCARD', first) < call('ZCARD', second) end)
  local ids, total = {}, 0
  if #keys == 1 then
    ids = call('ZREVRANGEBYSCORE', keys[1], '(' .. (args.before or '+inf'), '-inf', 'LIMIT', 0, args.limit)
    total = call('ZCARD', keys[1])
  else
    local candidates = call('ZREVRANGE', keys[1], 0, -1, 'WITHSCORES')
    for i = 1, #candidates, 2 do
      local id, is_match = candidates[i], true
      for k = 2, #keys do is_match = is_match and call('ZSCORE', keys[k], id) end
      if is_match then
        total = total + 1
        local is_on_page = not args.before or tonumber(candidates[i + 1]) < tonumber(args.before)
        if is_on_page and #ids < args.limit then table.insert(ids, id) end
      end
    end
  end
  local records = {}
  for i, id in ipairs(ids) do
    migrate_job(id)
    records[i] = get_record(id)
  end
  return { records = records, total = total }
end

function operations.get_totals()
  local totals = read_hash('totals') or {}
  totals.stored, totals.latency_counts, totals.queue_lengths, totals.queue_length = {}, {}, {}, 0
  for _, state in ipairs(STATES) do totals.stored[state] = call('ZCARD', PREFIX .. 'jobs:' .. state) end
  for _, bin in ipairs({ '+Inf', unpack(LATENCY_EDGES_S) }) do
    totals.latency_counts[tostring(bin)] = totals['latency:' .. bin] or 0
  end
  for _, queue in ipairs(QUEUES) do
    totals.queue_lengths[queue] = call('LLEN', PREFIX .. queue)
    totals.queue_length = totals.queue_length + call('ZCARD', PREFIX .. 'pending:' .. queue)
  end
  totals.workers = call('ZCOUNT', PREFIX .. 'workers', now, '+inf')
  return totals
end

function operations.list_workers()
  local workers = {}
  for i, name in ipairs(call('ZRANGEBYSCORE', PREFIX .. 'workers', now, '+inf')) do
    workers[i] = call('HGET', PREFIX .. 'worker-info', name)
  end
  return workers
end

function operations.get_usage()
  local live_bytes, file_bytes = unpack(call('HMGET', PREFIX .. 'totals', 'live_bytes', 'file_bytes'))
  return {
    live_bytes = live_bytes or 0,
    file_bytes = file_bytes or 0,
    upload_bytes = read_hash('upload-bytes') or {},
    queued_job_count = call('ZCARD', PREFIX .. 'jobs:queued'),
    has_garbage = call('EXISTS', PREFIX .. 'garbage') == 1,
  }
end

function operations.register_upload() call('ZADD', PREFIX .. 'uploads', now + args.lease_s, args.id) end

-- Returns false if the upload became a job.
function operations.abort_upload()
  if get_field(args.id, 'state') then return false end
  delete_blobs(args.id)
  return true
end

function operations.submit_job()
  local id = args.id
  local existing_id = args.key and call('GET', PREFIX .. 'key:' .. args.key) or get_field(id, 'id')
  if existing_id then
    migrate_job(existing_id)
    return get_record(existing_id)
  end
  if args.is_registered and not call('ZSCORE', PREFIX .. 'uploads', id) then return 'aborted' end
  if call('ZCARD', PREFIX .. 'jobs:queued') >= args.max_queued_jobs then return 'queue-full' end
  local number = increment_total('submitted', 1)
  increment_total('live_bytes', args.uploaded_bytes)
  local fields = { 'number', number, 'uploaded_bytes', format_integer(args.uploaded_bytes) }
  for _, field in ipairs({ 'keep_s', 'name', 'fingerprint', 'small_inputs', 'deliver_to', 'key' }) do
    if args[field] then fields[#fields + 1], fields[#fields + 2] = field, args[field] end
  end
  set_fields(id, unpack(fields))
  create_task(id, id, 'job', args.spec, args.queue)
  store_small_blobs(id)
  add_file_bytes(id, args.file_bytes)
  call('ZADD', PREFIX .. 'jobs', number, id)
  add_to_index(id, 'name:' .. args.name, number)
  for _, tag in ipairs(args.tags) do add_to_index(id, 'tag:' .. tag, number) end
  if #args.tags > 0 then set_fields(id, 'tags', cjson.encode(args.tags)) end
  if args.key then call('SET', PREFIX .. 'key:' .. args.key, id) end
  if args.is_registered then end_upload(id) end
  return get_record(id)
end

function operations.request_follow_up()
  if get_field(args.job, 'state') ~= 'succeeded' then return false end
  local state = get_field(args.id, 'state')
  if not state or state == 'failed' and now > get_field(args.id, 'finished_at') + args.retry_after_s then
    create_task(args.id, args.job, args.action, get_field(args.job, 'spec'), get_field(args.job, 'queue'))
    delete_fields(args.id, 'error', 'error_kind', 'column_mapping', 'lost_count', 'progress', 'finished_at')
    set_fields(args.id, 'arguments', args.arguments)
  end
  return get_record(args.id)
end

function operations.cancel_or_delete_job()
  local record = get_record(args.id)
  if record and is_live(record.state) then
    bypass_memory_limit()
    finish_task(args.id, 'cancelled')
    return get_record(args.id)
  end
  if record and not args.cancel_only then
    delete_job(args.id)
    record.is_deleted = true
  end
  return record
end

-- Renews the caller's uploads, and deletes expired jobs and aborted uploads. Returns whether more have expired.
function operations.delete_expired()
  for id, received_bytes in pairs(args.uploads) do
    if call('ZSCORE', PREFIX .. 'uploads', id) then
      bypass_memory_limit()
      call('ZADD', PREFIX .. 'uploads', now + args.lease_s, id)
      call('HSET', PREFIX .. 'upload-bytes', id, format_integer(received_bytes))
    end
  end
  for _, id in ipairs(list_expired('uploads')) do delete_blobs(id) end
  for _, id in ipairs(list_expired('expiry')) do delete_job(id) end
  return #list_expired('expiry') > 0
end
