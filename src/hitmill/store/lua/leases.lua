-- The operations of workers: the fenced claim, the lease, the commit and the reaper.
-- A task's field `lease` is its fencing token: each claim increments it, and only its latest value can commit.

local MAX_LOST_ATTEMPTS = 3
local WORKER_LOST = 'the worker was killed or stopped responding in each attempt; the job may need more memory'

local function holds_lease(id, lease)
  return tonumber(get_field(id, 'lease')) == lease and call('ZSCORE', PREFIX .. 'leases', id)
end

-- Returns an operation that runs `change(id)` only under the caller's lease, and responds with whether it did.
-- `is_repeat(id)` recognises a repeated call whose first response was lost, which also gets true.
local function fence_change(change, is_repeat)
  return function()
    if not holds_lease(args.id, args.lease) then return is_repeat and is_repeat(args.id) end
    bypass_memory_limit()
    change(args.id)
    return true
  end
end

local function delete_worker(name)
  call('ZREM', PREFIX .. 'workers', name)
  call('HDEL', PREFIX .. 'worker-info', name)
end

-- With no `consumer`, lists the tasks of all the worker's consumers.
local function list_worker_tasks(worker, consumer)
  local ids = {}
  for _, id in ipairs(call('ZRANGE', PREFIX .. 'leases', 0, -1)) do
    if get_field(id, 'worker') == worker then migrate_job_of_task(id) end
    local is_leased = get_field(id, 'worker') == worker and call('ZSCORE', PREFIX .. 'leases', id)
    if is_leased and (not consumer or get_field(id, 'consumer') == consumer) then table.insert(ids, id) end
  end
  return ids
end

local function fail_task(id, message, kind, column_mapping)
  set_fields(id, 'error', message, 'error_kind', kind)
  if column_mapping then set_fields(id, 'column_mapping', column_mapping) end
  finish_task(id, 'failed')
  if get_field(id, 'action') == 'part' then fail_task(get_field(id, 'job'), message, kind, column_mapping) end
end

local function requeue_task(id, queue, at_front)
  dequeue_task(id)
  set_state(id, 'queued', 'progress', 0, 'queue', queue)
  enqueue_task(id, queue, at_front)
end

local function retry_task(id)
  set_fields(id, 'is_retry', 1)
  requeue_task(id, get_field(id, 'queue'), true)
end

local function record_lost_attempt(id, reason)
  if increment_field(id, 'lost_count', 1) < MAX_LOST_ATTEMPTS then return retry_task(id) end
  fail_task(id, 'gave up after ' .. MAX_LOST_ATTEMPTS .. ' attempts: ' .. reason, 'service')
end

-- Returns the ids that were still leased: a part that fails cancels the other parts of its job.
local function record_lost_worker(ids)
  local lost_ids = {}
  for _, id in ipairs(ids) do
    migrate_job_of_task(id)
    if call('ZSCORE', PREFIX .. 'leases', id) then
      bypass_memory_limit()
      record_lost_attempt(id, WORKER_LOST)
      table.insert(lost_ids, id)
    end
  end
  return lost_ids
end

local function record_job_success(id)
  for name, amount in pairs(args.totals) do increment_total(name, amount) end
  local created_at, number = get_fields(id, 'created_at', 'number')
  local latency_s, bin = now - created_at, '+Inf'
  for i = #LATENCY_EDGES_S, 1, -1 do
    if latency_s <= LATENCY_EDGES_S[i] then bin = LATENCY_EDGES_S[i] end
  end
  increment_total('latency:' .. bin, 1)
  call('HINCRBYFLOAT', PREFIX .. 'totals', 'latency_sum_s', latency_s)
  add_to_index(id, 'complete:' .. tostring(args.is_complete), number)
  add_file_bytes(id, args.file_bytes)
end

local function record_part_success(job_id)
  local pending_count, part_count = increment_field(job_id, 'pending', -1), get_field(job_id, 'parts')
  set_fields(job_id, 'progress', (part_count - pending_count) / (part_count + 1))
  if pending_count == 0 then enqueue_task(job_id, 'large', true) end
end

-- A pending task whose sequence number is below that of the queue's next message has no message any more:
-- a worker has popped it. If no claim follows within `claim_timeout_s`, the message was lost.
local function resend_lost_messages(queue)
  local next_message, bound = call('LINDEX', PREFIX .. queue, -1), '+inf'
  if next_message then bound = '(' .. (next_message:match('"delivery_tag": "(%-?%d+)"') or '-inf') end
  local ids = call('ZRANGEBYSCORE', PREFIX .. 'pending:' .. queue, '-inf', bound, 'LIMIT', 0, BATCH_SIZE)
  for i = #ids, 1, -1 do
    bypass_memory_limit()
    call('HSETNX', PREFIX .. 'task:' .. ids[i], 'popped_at', now)
    if now >= get_field(ids[i], 'popped_at') + args.claim_timeout_s then
      delete_fields(ids[i], 'popped_at')
      enqueue_task(ids[i], queue, true)
    end
  end
end

-- Returns false for a stale or duplicate message. `claim_id` makes a repeat after a lost response idempotent.
function operations.claim_task()
  local id = args.id
  if call('ZREM', PREFIX .. 'pending:' .. args.queue, id) == 1 then
    call('ZADD', PREFIX .. 'leases', now + args.lease_s, id)
    local lease, started_at, popped_at, is_retry = get_fields(id, 'lease', 'started_at', 'popped_at', 'is_retry')
    set_state(id, 'running', 'lease', (lease or 0) + 1, 'started_at', started_at or now,
      'worker', args.worker, 'consumer', args.consumer, 'claim_id', args.claim_id)
    if popped_at or is_retry then delete_fields(id, 'popped_at', 'is_retry') end
    if is_retry then
      increment_field(get_field(id, 'action') == 'part' and get_field(id, 'job') or id, 'retries', 1)
      increment_total('retries', 1)
    end
  elseif get_field(id, 'claim_id') ~= args.claim_id or not call('ZSCORE', PREFIX .. 'leases', id) then
    return false
  end
  return attach_small_blobs(get_record(id), 'small_inputs')
end

-- Registers the worker as live and renews its leases. Returns the indices of the tasks whose lease it has lost.
function operations.send_heartbeat()
  bypass_memory_limit()
  call('ZADD', PREFIX .. 'workers', now + args.lease_s, args.worker)
  call('HSET', PREFIX .. 'worker-info', args.worker, args.info)
  local lost_leases = {}
  for i, task in ipairs(args.tasks) do
    if holds_lease(task.id, task.lease) then
      call('ZADD', PREFIX .. 'leases', now + args.lease_s, task.id)
      set_fields(task.id, 'progress', math.max(task.progress, get_field(task.id, 'progress') or 0))
    else
      table.insert(lost_leases, i - 1)
    end
  end
  return lost_leases
end

operations.commit_task = fence_change(function(id)
  local job_id, action = get_fields(id, 'job', 'action')
  store_small_blobs(job_id)
  local small_outputs = args.small_outputs and { 'small_outputs', args.small_outputs } or {}
  finish_task(id, 'succeeded', 'outcome', args.outcome, 'progress', 1, unpack(small_outputs))
  if id == job_id then
    record_job_success(id)
  elseif action == 'part' then
    record_part_success(job_id)
  end
end, function(id) return get_field(id, 'state') == 'succeeded' and tonumber(get_field(id, 'lease')) == args.lease end)

-- The job ends its lease and stays running. Its last part queues it again, to join the parts' results.
operations.split_job = fence_change(function(id)
  dequeue_task(id)
  store_small_blobs(id)
  for i, arguments in ipairs(args.parts) do
    local part_id = id .. '.part-' .. (i - 1)
    create_task(part_id, id, 'part', get_field(id, 'spec'), 'large')
    set_fields(part_id, 'arguments', arguments)
  end
  set_fields(id, 'parts', #args.parts, 'pending', #args.parts, 'split_lease', args.lease, 'queue', 'large')
end, function(id) return tonumber(get_field(id, 'split_lease')) == args.lease end)

operations.fail_task = fence_change(function(id) fail_task(id, args.message, args.kind, args.column_mapping) end)
operations.release_task = fence_change(function(id) record_lost_attempt(id, args.reason) end)
operations.move_to_large_queue = fence_change(function(id) requeue_task(id, 'large') end)

-- For a new consumer process: releases the leases of its predecessor. Returns the tasks that lost an attempt.
function operations.recover_tasks()
  local ids = list_worker_tasks(args.worker, args.consumer)
  if args.has_crashed then return record_lost_worker(ids) end
  for _, id in ipairs(ids) do
    bypass_memory_limit()
    requeue_task(id, get_field(id, 'queue'), true)
  end
  return {}
end

-- Requeues the worker's tasks. They are retried, but do not count towards MAX_LOST_ATTEMPTS.
function operations.unregister_worker()
  delete_worker(args.worker)
  for _, id in ipairs(list_worker_tasks(args.worker)) do retry_task(id) end
end

-- Sends a new message for each task whose message was lost or, with `expire_leases`, whose lease has expired.
function operations.reap_tasks()
  migrate_late_jobs()
  for _, queue in ipairs(QUEUES) do resend_lost_messages(queue) end
  if not args.expire_leases then return {} end
  operations.close_abandoned_streams()
  for _, name in ipairs(list_expired('workers')) do delete_worker(name) end
  return record_lost_worker(list_expired('leases'))
end
