-- In slurmctld, turn a job's vram into shards, and refuse a job whose GPUs no node has.
--
-- The site's script runs in between: it sees shards, and it may choose another partition, so they are worked out again
-- afterwards. If it has changed the list of GRES itself, its list stands.

local changes = require "rverify.changes"
local cluster = require "rverify.table"
local fit = require "rverify.fit"
local nodes = require "rverify.nodes"
local tres = require "rverify.tres"
local vram = require "rverify.vram"

local TRES_FIELDS = { "tres_per_node", "tres_per_socket", "tres_per_task", "tres_per_job" }
local INVALID_GRES = slurm.ESLURM_INVALID_GRES or 2072 -- before 23.02, Slurm gives a script no name for it
local NO_VAL = 4294967294
local NO_VAL16 = 65534
local PENDING = 0 -- the low byte of job_state; the rest are flags

-- Return a number from a job, or nil if it is not set. Slurm marks that with the two highest values of its type.
local function given(number, no_value) return number and number > 0 and number < no_value and number or nil end

local function not_empty(text) return text ~= "" and text or nil end

-- Return what a job asks for. For `scontrol update`, `record` has the values that `description` leaves as they are.
local function read_job(description, record)
    local job = {
        partition = not_empty(description.partition or record.partition),
        reservation = not_empty(description.reservation or record.resv_name),
        required_nodes = not_empty(description.req_nodes),
        excluded_nodes = description.exc_nodes,
        constraint = not_empty(description.features or record.features),
        tasks = given(description.num_tasks, NO_VAL),
        min_nodes = given(description.min_nodes, NO_VAL) or given(record.min_nodes, NO_VAL) or 1,
    }
    for _, field in ipairs(TRES_FIELDS) do job[field] = not_empty(description[field] or record[field]) end
    local reservation = job.reservation and slurm.reservations[job.reservation]
    job.reserved_nodes = reservation and not_empty(reservation.node_list)

    local tasks_per_node = given(description.ntasks_per_node, NO_VAL16)
    if job.tasks and tasks_per_node then
        job.min_nodes = math.max(job.min_nodes, math.ceil(job.tasks / tasks_per_node))
    end
    -- Without a limit, Slurm adds nodes until the tasks and --gpus have room. A record does not show its tasks.
    local may_spread = job.tres_per_job or record.job_id
    local limit = given(description.max_nodes, NO_VAL) or given(record.max_nodes, NO_VAL)
    job.max_nodes = math.max(limit or (may_spread and math.huge) or job.tasks or 1, job.min_nodes)

    -- An older Slurm adds an update's GRES to those that the job has, so its shards cannot change their type.
    for _, entry in ipairs(tres.parse_as_written(record.tres_per_node)) do
        if entry.name == "shard" and entry.prefix == "gres:" then job.earlier_shards = entry end
    end
    return job
end

-- Return the least that a job must have for one entry of its lists. See fit.lua.
local function need_of(job, field, entry)
    local need = { name = entry.name, type = entry.type, nodes = job.min_nodes, each = entry.count, total = 0 }
    if field == "tres_per_task" then need.total = entry.count * (job.tasks or 1) end
    if field == "tres_per_job" then
        need.each = 1
        need.total = entry.count
    end
    return need
end

-- Return the entries of each of a job's lists, and the set of the names of the GRES that it wants.
local function read_lists(job)
    local lists = {}
    local names = {}
    for _, field in ipairs(TRES_FIELDS) do
        lists[field] = tres.parse(job[field])
        for _, entry in ipairs(lists[field]) do
            if entry.name and entry.count ~= 0 then names[entry.name] = true end
        end
    end
    return lists, names
end

local function why_malformed(lists, names)
    if names.gpu or names.shard or names.mps then
        return "vram is a part of one GPU, and cannot go with gpu, shard or mps. Ask for only one of them"
    end
    for _, field in ipairs(TRES_FIELDS) do
        for _, entry in ipairs(lists[field]) do
            local reason = tres.is_vram(entry) and vram.why_malformed(entry)
            if reason then return reason end
        end
    end
    return nil
end

-- Replace the vram in one of a job's lists by shards. Return why it could never run, or nil.
local function replace_vram(job, field, entries, pools)
    local facts = {
        need_of = function(entry) return need_of(job, field, entry) end,
        likely_pools = nodes.likely_pools(job, pools),
        earlier_shards = job.earlier_shards,
    }
    local never
    for index, request in ipairs(entries) do
        if tres.is_vram(request) then
            local shards, reason = vram.shards_for_job(request, facts, pools)
            never = never or reason
            shards = shards or vram.shards_anywhere(request)
            -- If the count would be too low elsewhere, note the request, in case the job moves to another partition.
            local with_note = not vram.is_enough(shards, request, cluster.groups)
            entries[index] = tres.shards_entry(request, shards, with_note)
        end
    end
    return never
end

local function needs_of(job, lists)
    local needs = {}
    for _, field in ipairs(TRES_FIELDS) do
        -- Of several entries for one GRES and type, Slurm takes the last.
        local is_seen = {}
        for index = #lists[field], 1, -1 do
            local entry = lists[field][index]
            local key = fit.NOUNS[entry.name] and entry.count > 0 and entry.name .. ":" .. (entry.type or "")
            if key and not is_seen[key] then
                is_seen[key] = true
                table.insert(needs, need_of(job, field, entry))
            end
        end
    end
    return needs
end

-- Decide about a job, and change nothing. The result has the job's new `lists` by field, and may have a reason:
-- `malformed`, or `never` if it could not run on the nodes in the table.
local function decide(job, partitions)
    local decision = { lists = {} }
    local lists, names = read_lists(job)
    local wants_vram = names.vram and cluster.session_memory
    if not (wants_vram or names.gpu or names.shard or names.mps) then return decision end
    decision.malformed = wants_vram and why_malformed(lists, names)
    if decision.malformed then return decision end

    local pools = nodes.pools_of(job, partitions)
    local never
    for _, field in ipairs(wants_vram and TRES_FIELDS or {}) do
        never = replace_vram(job, field, lists[field], pools) or never
        local list = not_empty(tres.join(lists[field]))
        if list ~= job[field] then decision.lists[field] = list end
    end
    if not nodes.has_unknown(pools) then decision.never = never or fit.why_never(pools, needs_of(job, lists)) end
    return decision
end

-- Return the message with which to refuse a job, or nil to accept it.
local function refusal_of(decision)
    if not decision.never then return decision.malformed end
    local changed_file = changes.changed_file()
    if changed_file then
        local advice = "Run `rverify slurm install --job-submit` again"
        slurm.log_info("rverify: %s has changed, so no job is refused for its size. %s", changed_file, advice)
        return nil
    end
    return "this job could never run: " .. decision.never
end

-- Show the site's script the job's shards, and return the function that decides once that has run. See chain.lua.
local function start(description, record, partitions)
    local asked = {}
    local shown = decide(read_job(description, record), partitions).lists
    for field in pairs(shown) do asked[field] = description[field] or record[field] end
    for field, list in pairs(shown) do description[field] = list end

    return function()
        for field, list in pairs(shown) do
            if description[field] == list then description[field] = asked[field] end
        end
        local decision = decide(read_job(description, record), partitions)
        local refusal = refusal_of(decision)
        if refusal then
            slurm.log_user("rverify: %s", refusal)
            return INVALID_GRES
        end
        for field, list in pairs(decision.lists) do description[field] = list end
        return nil
    end
end

-- Tell whether an update changes where a job could run. Any other, such as a hold, is never refused.
local function changes_resources(description)
    for _, field in ipairs(TRES_FIELDS) do
        if description[field] then return true end
    end
    local names_nodes = description.req_nodes or description.exc_nodes
    return description.partition or names_nodes or given(description.min_nodes, NO_VAL)
end

local plugin = {}

function plugin.slurm_job_submit(description, partitions) return start(description, {}, partitions) end

function plugin.slurm_job_modify(description, record, partitions)
    if record.job_state % 256 ~= PENDING or not changes_resources(description) then return nil end
    return start(description, record, partitions)
end

return plugin
