-- Turn a request for GPU memory into shards.
--
-- Slurm takes one count, and may then put the job on any GPU that has that many. Where GPUs differ, the count must be
-- enough on each of those. With a 16G card in 16 shards and an 80G card in 20:
--
--   vram:8G    shard:8         8G of the one, or 32G of the other
--   vram:20G   shard:big:5     5 shards without a type could be 5G of the small card
--              shard:17        the same, if slurm.conf gives the shards no types: only the large card has 17

local cluster = require "rverify.table"
local fit = require "rverify.fit"
local nodes = require "rverify.nodes"
local tres = require "rverify.tres"

local vram = {}

local MIB = 2 ^ 20

local function has_type(gpu, gpu_type) return not gpu_type or (gpu.type or ""):lower() == gpu_type:lower() end

-- Return how many of a GPU's shards a request takes, or nil if the GPU cannot serve it.
local function count_on(gpu, request)
    if not gpu.memory or request.count > gpu.memory or not has_type(gpu, request.type) then return nil end
    return math.min(math.ceil(request.count / gpu.shard_memory), gpu.shard) -- all of its shards are all of its memory
end

-- Return the shards that are enough on a node that is not in the table, by the policy's smallest session_memory.
function vram.shards_anywhere(request)
    return { count = math.ceil(request.count / cluster.session_memory), type = request.type }
end

-- Tell whether every GPU that Slurm could choose for these shards would serve the request.
function vram.is_enough(shards, request, groups)
    local need = { name = "shard", type = shards.type }
    for _, group in ipairs(groups) do
        local is_possible_node = fit.capacity(group, need) >= shards.count
        for _, gpu in ipairs(is_possible_node and group.gpus or {}) do
            local fewest = cluster.spreads_shares and 1 or shards.count
            if gpu.shard >= fewest and has_type(gpu, shards.type) then
                -- If Gres= gives the shards no type, Slurm starts a job that names one, and gives it no GPU.
                if shards.type and not gpu.has_typed_shards then return false end
                if (count_on(gpu, request) or math.huge) > shards.count then return false end
            end
        end
    end
    return true
end

-- Return the requests for shards that are worth trying, the best first.
local function choices_for(request, groups)
    local choices = {}
    local is_listed = {}
    local function add(rank, count, gpu_type)
        local key = string.format("%d %.0f %s", rank, count, gpu_type or "")
        if not is_listed[key] then
            is_listed[key] = true
            table.insert(choices, { rank = rank, count = count, type = gpu_type, position = #choices })
        end
    end

    -- A type leaves the job fewer GPUs to run on, so it is the second choice unless the user named it.
    local typed_rank = request.type and 1 or 3
    for _, group in ipairs(groups) do
        for _, gpu in ipairs(group.gpus) do
            local count = count_on(gpu, request)
            if count then
                add(2, count)
                if gpu.type then add(typed_rank, count, gpu.type) end
            end
            -- The last resort is one shard more than a GPU has, which keeps the job off that GPU.
            add(4, gpu.shard + 1)
            if gpu.type then add(5, gpu.shard + 1, gpu.type) end
        end
    end
    add(4, vram.shards_anywhere(request).count)

    table.sort(choices, function(one, other)
        if one.rank ~= other.rank then return one.rank < other.rank end
        if one.count ~= other.count then return one.count < other.count end
        return one.position < other.position
    end)
    return choices
end

-- Return why no choice of shards serves a request.
local function why_no_shards(request, pools, need)
    local places = {}
    for index, pool in ipairs(pools) do places[index] = pool.place end
    local place = table.concat(places, " or ")
    local noun = request.type and request.type .. " GPU" or "GPU"
    local wanted = string.format("it wants %s of one %s's memory", request.size, noun)

    local largest = 0
    local is_large_enough = {}
    for _, group in ipairs(nodes.groups_in(pools)) do
        for _, gpu in ipairs(group.gpus) do
            if gpu.memory and has_type(gpu, request.type) then largest = math.max(largest, gpu.memory) end
            if count_on(gpu, request) then is_large_enough[group] = true end
        end
    end
    local most_nodes = 0
    for _, pool in ipairs(pools) do
        local node_count = 0
        for group, count in pairs(pool.counts) do node_count = node_count + (is_large_enough[group] and count or 0) end
        most_nodes = math.max(most_nodes, node_count)
    end

    if largest == 0 then return string.format("%s, and no %s in %s is shared by memory", wanted, noun, place) end
    if most_nodes == 0 then
        local limit = tres.format_size(largest)
        return string.format("%s, and no shared %s in %s has more than %s", wanted, noun, place, limit)
    end
    if most_nodes < need.nodes then
        local found = string.format("%s has only %d with that much", place, most_nodes)
        return string.format("%s on each of %.0f nodes, and %s", wanted, need.nodes, found)
    end
    return string.format(
        "%s, and no request for shards gets that for certain in %s. Name a partition or nodes whose GPUs are alike",
        wanted, place
    )
end

-- Return what is wrong with the way that a request is written, or nil.
function vram.why_malformed(request)
    if request.count and request.count >= MIB then return nil end
    return request.text:sub(#request.prefix + 1) .. " needs a size with its unit, as in vram:20G or vram:TYPE:20G"
end

-- Return the best shards that are enough anywhere in `pools`, and that fit somewhere in `target_pools`.
local function choose(request, job, pools, target_pools)
    local groups = nodes.groups_in(pools)
    local has_unknown = nodes.has_unknown(pools)
    for _, shards in ipairs(choices_for(request, nodes.groups_in(target_pools))) do
        -- Without a type, the job could also go to a node that is not in the table.
        local suits_any_node = not request.type and shards.count >= vram.shards_anywhere(request).count
        local could_fall_short = has_unknown and not shards.type and not suits_any_node
        local changes_type = job.earlier_shards and job.earlier_shards.type ~= shards.type
        if not could_fall_short and not changes_type and vram.is_enough(shards, request, groups) then
            local need = job.need_of(tres.shards_entry(request, shards))
            if not fit.why_never(target_pools, { need }) then return shards end
        end
    end
    return nil
end

-- Return the reason if a request for each task could be met for one task, but not for all of the job's.
local function why_too_many_tasks(request, job, pools)
    local function need_of_one_task(entry)
        local need = job.need_of(entry)
        need.total = 0
        return need
    end
    local shards = choose(request, { need_of = need_of_one_task }, pools, pools)
    local reason = shards and fit.why_never(pools, { job.need_of(tres.shards_entry(request, shards)) })
    return reason and string.format("with %s for each task, %s", request.size, reason)
end

-- Return the shards for a job's request, or nil and the reason. `job` has:
--   need_of         a function that returns the job's need (see fit.lua) for an entry of the request's list
--   likely_pools    those of `nodes.likely_pools`, if any
--   earlier_shards  shards whose type the result must have, if any
function vram.shards_for_job(request, job, pools)
    local shards = job.likely_pools and choose(request, job, pools, job.likely_pools)
    shards = shards or choose(request, job, pools, pools)
    if shards then return shards end
    if job.earlier_shards and choose(request, { need_of = job.need_of }, pools, pools) then
        return nil, "it needs shards of another type, and this Slurm cannot change that. Submit the job again"
    end
    return nil, why_too_many_tasks(request, job, pools) or why_no_shards(request, pools, job.need_of(request))
end

-- Return the shards for a step on these groups of nodes.
--
-- A step only takes a part of its job's shards, and which GPU those are on is not known here. So it gets the lowest
-- count of any GPU, which cannot be more than a job has that asked for as much.
function vram.shards_for_step(request, groups)
    local lowest = math.huge
    for _, group in ipairs(groups) do
        for _, gpu in ipairs(group.gpus) do lowest = math.min(lowest, count_on(gpu, request) or math.huge) end
    end
    return { count = lowest < math.huge and lowest or vram.shards_anywhere(request).count }
end

return vram
