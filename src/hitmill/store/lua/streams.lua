-- The operations of streams. A stream is a job that stays running without a lease while it waits for batches.
--
-- The job's own task continues from the last checkpoint. While batches arrive, it publishes rows and commits
-- checkpoints. Its child tasks cluster single frames on other workers, and only its own attempt uses them.
--
-- The job's hash has the fields stream_* of TaskRecord (records.py), and:
--   stream_cursor            the checkpoint's next batch. It returns to 0 while a raw run's look-ahead lasts
--   stream_consumed          the number of batches that the checkpoint does not need
--   stream_checkpoint_lease  the lease of the last task that ended with a checkpoint
-- The job's data hash has, with the prefix "stream:":
--   batch:N                  a batch that is not consumed, as StoredBatch
--   checksum:N               the checksum of a batch that is not consumed or is recent
--   checkpoint               the value that stream_output had at the checkpoint
-- The key "streams" is a zset of the open streams, by the time at which they count as abandoned.
-- The channel "batches:JOB" tells the running task that a batch has arrived or the stream has been closed.

local MAX_LISTED_BATCHES = 256
local KEPT_CHECKSUM_COUNT = 4096

local function get_count(id, name) return tonumber(get_field(id, 'stream_' .. name)) or 0 end
local function get_batch_count(id) return tonumber(get_field(id, 'stream_batch_count')) end
local function get_entry(id, name) return call('HGET', PREFIX .. 'data:' .. id, 'stream:' .. name) end
local function set_entry(id, name, value) call('HSET', PREFIX .. 'data:' .. id, 'stream:' .. name, value) end
local function delete_entry(id, name) call('HDEL', PREFIX .. 'data:' .. id, 'stream:' .. name) end

-- Sends the job's own task if it has work and is not pending or leased. The task itself leaves the small queue
-- if a batch is large.
local function schedule_task(id, queue)
  if call('ZSCORE', PREFIX .. 'leases', id) then return call('PUBLISH', PREFIX .. 'batches:' .. id, '') end
  local cursor = get_count(id, 'cursor')
  if cursor == get_count(id, 'received') and cursor ~= get_batch_count(id) then return end
  for _, name in ipairs(QUEUES) do
    if call('ZSCORE', PREFIX .. 'pending:' .. name, id) then return end
  end
  set_fields(id, 'queue', queue or 'small')
  enqueue_task(id, queue or 'small')
end

local function delete_child_task(job_id, id)
  bypass_memory_limit()
  delete_task(id)
  call('SREM', PREFIX .. 'tasks:' .. job_id, id)
end

local function publish_rows(id)
  bypass_memory_limit()
  set_fields(id, 'stream_output', args.output)
  call('PUBLISH', PREFIX .. 'ended', id) -- Wakes the requests that wait for rows.
end

-- Returns the job's record. Its `verdict` says what became of the batch.
function operations.add_batch()
  local id, number = args.id, args.number
  local function respond(verdict)
    local record = get_record(id)
    if record then record.verdict = verdict end
    return record
  end
  local received_count, checksum = get_count(id, 'received'), get_entry(id, 'checksum:' .. number)
  if checksum and checksum ~= args.checksum then return respond('conflict') end
  if checksum or number < received_count then
    -- A repeat of this very call, whose response was lost, must not make the caller delete the blob.
    return respond(get_entry(id, 'batch:' .. number) == args.batch and 'stored' or 'repeat')
  end
  if not is_live(get_field(id, 'state')) or number >= (get_batch_count(id) or math.huge) then
    return respond('ended')
  end
  if number > received_count and get_count(id, 'waiting_bytes') > args.max_waiting_bytes then
    return respond('full')
  end
  set_entry(id, 'batch:' .. number, args.batch)
  set_entry(id, 'checksum:' .. number, args.checksum)
  while get_entry(id, 'batch:' .. received_count) do received_count = received_count + 1 end
  set_fields(id, 'stream_received', received_count, 'stream_stop', math.max(get_count(id, 'stop'), number + 1))
  local batch = cjson.decode(args.batch)
  increment_field(id, 'stream_waiting_bytes', batch.accounted_bytes)
  increment_field(id, 'stream_input_bytes', batch.blob.size)
  call('ZADD', PREFIX .. 'streams', now + args.idle_timeout_s, id)
  schedule_task(id)
  return respond('stored')
end

-- Returns the job's record. The caller compares its batch count with the requested one.
function operations.close_stream()
  local id = args.id
  if is_live(get_field(id, 'state')) and not get_batch_count(id) and args.batch_count >= get_count(id, 'stop') then
    bypass_memory_limit()
    set_fields(id, 'stream_batch_count', args.batch_count, 'stream_stop', args.batch_count)
    schedule_task(id)
  end
  return get_record(id)
end

-- Ends each stream whose idle timeout has passed, after its last batch before the first missing one.
function operations.close_abandoned_streams()
  for _, id in ipairs(list_expired('streams')) do
    call('ZREM', PREFIX .. 'streams', id)
    local received_count = get_count(id, 'received')
    if is_live(get_field(id, 'state')) and received_count ~= get_batch_count(id) then
      set_fields(id, 'stream_batch_count', received_count, 'stream_is_abandoned', 'true')
      schedule_task(id)
    end
  end
end

-- Deletes the child tasks of a lost attempt, and returns the checkpoint.
function operations.resume_stream()
  local id = args.id
  if not holds_lease(id, args.lease) then return false end
  for _, child_id in ipairs(list_child_tasks(id)) do delete_child_task(id, child_id) end
  return get_entry(id, 'checkpoint') or '{}'
end

-- Publishes any `output`. Returns the batches from `start` on, until they have `max_bytes`, as a BatchListing.
function operations.list_batches()
  local id = args.id
  if not holds_lease(id, args.lease) then return false end
  if args.output then publish_rows(id) end
  local batches, byte_count, stop = {}, 0, get_count(id, 'received')
  while args.start + #batches < stop and byte_count < args.max_bytes and #batches < MAX_LISTED_BATCHES do
    table.insert(batches, get_entry(id, 'batch:' .. (args.start + #batches)))
    byte_count = byte_count + cjson.decode(batches[#batches]).blob.size
  end
  local pending_key = PREFIX .. 'pending:' .. get_field(id, 'queue')
  local other_count = call('ZCARD', pending_key)
  for _, child_id in ipairs(list_child_tasks(id)) do
    if call('ZSCORE', pending_key, child_id) then other_count = other_count - 1 end
  end
  return {
    batches = '[' .. table.concat(batches, ',') .. ']',
    is_full = byte_count >= args.max_bytes or #batches == MAX_LISTED_BATCHES,
    is_ended = args.start == get_batch_count(id),
    is_abandoned = get_field(id, 'stream_is_abandoned') == 'true',
    has_other_tasks = other_count > 0,
    worker_count = call('ZCOUNT', PREFIX .. 'workers', now, '+inf'),
  }
end

operations.publish_rows = fence_change(publish_rows)

operations.create_stream_child = fence_change(function(id)
  if get_field(args.child_id, 'state') then return end
  create_task(args.child_id, id, args.action, get_fields(id, 'spec', 'queue'))
  set_fields(args.child_id, 'arguments', args.arguments)
end)

operations.delete_stream_child = fence_change(function(id) delete_child_task(id, args.child_id) end)

-- Stores `checkpoint`, and publishes `output`. With `next_queue` it ends the lease, and the job stays running.
operations.commit_checkpoint = fence_change(function(id)
  for number = get_count(id, 'consumed'), args.consumed_count - 1 do
    increment_field(id, 'stream_waiting_bytes', 0 - cjson.decode(get_entry(id, 'batch:' .. number)).accounted_bytes)
    delete_entry(id, 'batch:' .. number)
    delete_entry(id, 'checksum:' .. (number - KEPT_CHECKSUM_COUNT))
  end
  set_entry(id, 'checkpoint', args.checkpoint)
  set_fields(id, 'stream_cursor', args.next_index, 'stream_consumed', args.consumed_count)
  delete_fields(id, 'lost_count')
  call('ZADD', PREFIX .. 'streams', 'NX', now + args.idle_timeout_s, id)
  publish_rows(id)
  if args.next_queue then
    set_fields(id, 'stream_checkpoint_lease', args.lease)
    dequeue_task(id)
    schedule_task(id, args.next_queue)
  end
end, function(id) return get_count(id, 'checkpoint_lease') == args.lease end)
