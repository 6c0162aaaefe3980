-- Read from R what the job holds on this node.
--
-- Whole GPUs are in R_lite. sched-rverify also records each GPU under R.scheduling (see rspec/scheduling.py), and a
-- shared GPU is listed only there.

local util = require "rverify.util"

-- Return this rank's {core = IDSET, gpu = IDSET} from R_lite.
local function r_lite_children(info, rank)
    for _, group in ipairs(info.R.execution.R_lite) do
        if util.idset_contains(group.rank, rank.broker_rank) then return group.children end
    end
end

-- Return the smallest value that a jobspec's count allows. That is a number, or a range such as "2-4" or {min = 2}.
local function min_count(count)
    return tonumber(util.get(count, "min") or tostring(count):match("%d+"))
end

-- Return the count of the first GPU in a jobspec's resource tree, or nil if it has none.
local function gpus_per_slot(resources)
    for _, vertex in ipairs(resources or {}) do
        local count = vertex.type == "gpu" and min_count(vertex.count) or gpus_per_slot(vertex.with)
        if count then return count end
    end
end

-- Return the table that the other modules call `held`. `info` is shell.info, and `rank` is shell.rankinfo.
--   gpus              the job's entries of node.gpus in id order, each with its `share` from R.scheduling, or {}
--   allocated_gpus    the same, but this list keeps any GPU that withheld_gpus.lua takes out of `gpus`
--   is_shared         whether the job shares its GPUs with others
--   r_lite_ids        the ids in R_lite
--   unknown_id        an id in R that the node's topology lacks, if there is any
--   gpus_per_slot     from the jobspec, or nil
--   slot_count        how many slots the job has here. It is right only if the job shares its GPUs
--   has_spare_slot    whether Flux gave a slot here to no task, as with -N2 -n3
--   is_slot_per_task  false where the tasks are counted by node or core, as in flux alloc or with --tasks-per-node
return function(node, info, rank)
    local children = r_lite_children(info, rank)
    local held = {
        gpus = {},
        is_shared = false,
        r_lite_ids = util.parse_idset(children.gpu),
        gpus_per_slot = gpus_per_slot(info.jobspec.resources),
        -- The shell trims a spare slot from its rankinfo, but not from R.
        has_spare_slot = #util.parse_idset(children.core) > #util.parse_idset(rank.resources.cores),
        is_slot_per_task = shell.options["per-resource"] == nil,
    }

    -- Another scheduler, in a child instance, passes the enclosing job's record on to every job. So a whole GPU counts
    -- only if it is in R_lite, and a shared one only if the job asks for GPUs, or an admin has written its R.
    local may_share = held.gpus_per_slot or util.get(info.jobspec, "attributes", "system", "alloc-bypass")
    local shares = {} -- by the id in R
    for _, id in ipairs(held.r_lite_ids) do shares[id] = {} end
    for _, share in ipairs(util.recorded_node(info, rank).gpus or {}) do
        local is_own_share = share.sessions and may_share
        if is_own_share or shares[share.id] then shares[share.id] = share end
        if is_own_share then held.is_shared = true end
    end

    local slots_on_gpus = 0 -- a slot counts once on each of its GPUs
    for _, gpu in ipairs(node.gpus) do
        local share = shares[gpu.id_in_r]
        if share then
            table.insert(held.gpus, setmetatable({ share = share }, { __index = gpu }))
            slots_on_gpus = slots_on_gpus + (share.slots or 1)
            shares[gpu.id_in_r] = nil
        end
    end
    held.allocated_gpus = held.gpus
    held.unknown_id = next(shares)
    held.slot_count = slots_on_gpus / math.max(held.gpus_per_slot or 1, 1)
    return held
end
