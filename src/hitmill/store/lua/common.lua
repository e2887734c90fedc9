-- Each change to a job is one call of a script, so it is atomic. scripts.py builds one script for each function
-- in `operations`, from main.lua and the top-level statements that it needs. Each statement defines one name.
-- ARGV[1] holds the operation's arguments as JSON. Further arguments are the fields and bytes of small blobs to
-- store in the same call. The response is JSON, followed by any small blobs.
--
-- Keys, all with the prefix "hitmill:":
--   small, large       list    the two Celery queues: one message for each pending task
--   pending:QUEUE      zset    the unclaimed tasks, by the sequence number of their message
--   leases             zset    the running tasks, by the expiry time of their lease
--   task:ID            hash    a task's record (see records.py)
--   tasks:JOB          set     the ids of a job's parts and follow-ups
--   data:JOB           hash    the chunks of a job's blobs
--   jobs, jobs:STATE, jobs:name:NAME, jobs:tag:TAG, jobs:complete:BOOLEAN
--                      zset    the indexes of jobs, by serial number
--   expiry             zset    the finished jobs, by deletion time
--   uploads            zset    the uploads in progress, by the time at which they count as aborted
--   upload-bytes       hash    the bytes that each upload in progress has received
--   garbage            set     the deleted jobs whose files still exist
--   garbage-batches    set     the failed and cancelled streams whose unframed batches still exist
--   key:KEY            string  the job of an idempotency key
--   workers            zset    the workers, by the expiry time of their heartbeat
--   worker-info        hash    each worker's description
--   totals             hash    the counters of /metrics, and:
--                              live_bytes, the uploads of the queued and running jobs;
--                              file_bytes, the inputs and results in the blob store;
--                              sequence, the last message's sequence number
--
-- scripts.py defines operations, FORMAT_VERSION and fill_message_template before this line.

local PREFIX = 'hitmill:'
local QUEUES = { 'small', 'large' }
local BATCH_SIZE = 200

local call = redis.call
local args = cjson.decode(ARGV[1])
local time = call('TIME')
local now = time[1] + time[2] / 1e6

local function get_field(id, field) return call('HGET', PREFIX .. 'task:' .. id, field) end
local function get_fields(id, ...) return unpack(call('HMGET', PREFIX .. 'task:' .. id, ...)) end
local function set_fields(id, ...) call('HSET', PREFIX .. 'task:' .. id, ...) end
local function delete_fields(id, ...) return call('HDEL', PREFIX .. 'task:' .. id, ...) end
local function is_live(state) return state == 'queued' or state == 'running' end
local function list_child_tasks(job_id) return call('SMEMBERS', PREFIX .. 'tasks:' .. job_id) end

-- Lua would write a large number with an exponent, which HINCRBY rejects.
local function format_integer(value) return string.format('%d', value) end

local function increment_field(id, field, amount)
  return call('HINCRBY', PREFIX .. 'task:' .. id, field, format_integer(amount))
end

local function increment_total(name, amount)
  return call('HINCRBY', PREFIX .. 'totals', name, format_integer(amount))
end

local function list_expired(key)
  return call('ZRANGEBYSCORE', PREFIX .. key, '-inf', now, 'LIMIT', 0, BATCH_SIZE)
end

-- Returns false if the key does not exist.
local function read_hash(key)
  local items, fields = call('HGETALL', PREFIX .. key), {}
  for i = 1, #items, 2 do fields[items[i]] = items[i + 1] end
  return #items > 0 and fields
end

local function get_record(id) return read_hash('task:' .. id) end

-- At maxmemory Redis rejects a script only at its first write, and only if that write allocates memory.
-- Accepted jobs must still run and finish, so their operations start with a write that allocates none.
local function bypass_memory_limit() call('DEL', PREFIX .. 'unused') end

local function store_small_blobs(job_id)
  for i = 2, #ARGV, 2 do call('HSET', PREFIX .. 'data:' .. job_id, ARGV[i], ARGV[i + 1]) end
end

-- Returns the record and the small blobs that its `field` lists.
local function attach_small_blobs(record, field)
  if not (record and record[field]) then return record end
  return record, call('HMGET', PREFIX .. 'data:' .. record.job, unpack(cjson.decode(record[field])))
end

-- Further arguments are fields and values to set too.
local function set_state(id, state, ...)
  local number, previous_state = get_fields(id, 'number', 'state')
  if number then
    if previous_state then call('ZREM', PREFIX .. 'jobs:' .. previous_state, id) end
    call('ZADD', PREFIX .. 'jobs:' .. state, number, id)
  end
  set_fields(id, 'state', state, ...)
end

local function add_to_index(job_id, index, number)
  call('ZADD', PREFIX .. 'jobs:' .. index, number or get_field(job_id, 'number'), job_id)
end

local function add_file_bytes(job_id, byte_count)
  if byte_count > 0 then
    increment_field(job_id, 'file_bytes', byte_count)
    increment_total('file_bytes', byte_count)
  end
end

local function format_message(id, queue, sequence)
  return fill_message_template(id, queue, format_integer(sequence))
end

-- Sends the task's Celery message. Celery pops from the right, and a message for the front of the queue gets
-- a negative sequence number, so each queue is always sorted by sequence number. The reaper relies on that.
local function enqueue_task(id, queue, at_front)
  local sequence = increment_total('sequence', 1) * (at_front and -1 or 1)
  call('ZADD', PREFIX .. 'pending:' .. queue, sequence, id)
  call(at_front and 'RPUSH' or 'LPUSH', PREFIX .. queue, format_message(id, queue, sequence))
end

-- Ends the task's lease, or removes its message from the queue.
local function dequeue_task(id)
  if call('ZREM', PREFIX .. 'leases', id) == 1 then return end
  for _, queue in ipairs(QUEUES) do
    local key = PREFIX .. 'pending:' .. queue
    local rank = call('ZRANK', key, id)
    if rank then
      local direction = 2 * rank < call('ZCARD', key) and -1 or 1 -- LREM searches from the nearer end
      call('LREM', PREFIX .. queue, direction, format_message(id, queue, call('ZSCORE', key, id)))
      call('ZREM', key, id)
    end
  end
end

local function create_task(id, job_id, action, spec, queue)
  set_state(id, 'queued', 'version', FORMAT_VERSION, 'id', id, 'job', job_id, 'action', action, 'spec', spec,
    'queue', queue, 'created_at', now)
  enqueue_task(id, queue)
  if id ~= job_id then call('SADD', PREFIX .. 'tasks:' .. job_id, id) end
end

local function delete_task(id)
  dequeue_task(id)
  call('DEL', PREFIX .. 'task:' .. id)
end

-- Further arguments are fields and values to set too.
local function finish_task(id, state, ...)
  dequeue_task(id)
  set_state(id, state, 'finished_at', now, ...)
  local job_id, keep_s, uploaded_bytes, channel = get_fields(id, 'job', 'keep_s', 'uploaded_bytes', 'deliver_to')
  if job_id == id then
    for _, child_id in ipairs(list_child_tasks(id)) do
      if is_live(get_field(child_id, 'state')) then finish_task(child_id, 'cancelled') end
    end
    if state ~= 'succeeded' and delete_fields(id, 'stream_waiting_bytes') == 1 then
      call('SADD', PREFIX .. 'garbage-batches', id)
    end
    set_fields(id, 'expires_at', now + keep_s)
    call('ZADD', PREFIX .. 'expiry', now + keep_s, id)
    increment_total(state, 1)
    increment_total('live_bytes', 0 - (uploaded_bytes or 0))
  end
  -- The API process that holds the submission's request gets the result without another round trip.
  if channel then
    local record, blobs = attach_small_blobs(get_record(id), 'small_outputs')
    call('PUBLISH', channel, table.concat({ cjson.encode(record), '\n', unpack(blobs or {}) }))
  end
  call('PUBLISH', PREFIX .. 'ended', id)
end
