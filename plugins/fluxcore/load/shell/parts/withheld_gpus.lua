-- Keep a job off the GPUs that another scheduler has given it although they are out of service.
--
-- Fluxion lists all of a node's GPUs in the R of a job that has the node whole. The drain service leaves the list of
-- those that are out beside the broker's socket (drains/shell_lists.py), and this module is loaded only if there is one.

local missing_gpus = require "rverify.missing_gpus"
local util = require "rverify.util"

-- Return how many GPUs the job has asked for on this node, or fewer where the jobspec does not tell.
local function gpus_asked_for(held, rank)
    local has_task_for_each_slot = held.is_slot_per_task and not shell.options.taskmap
    return (held.gpus_per_slot or 0) * (has_task_for_each_slot and rank.ntasks or 1)
end

-- Deal with a job that counts on a GPU that is out of service. One that had the GPU before then goes on, as a running
-- job does. Any other was started in the moment before the scheduler was told, and is ended.
local function warn_or_end(gpu, info, rank)
    local message = ("rverify: GPU %d of %s is out of service: %s"):format(gpu.id, rank.name, gpu.reason)
    if gpu.since and (info.R.execution.starttime or 0) > gpu.since then
        shell.die(message .. ". The job was given it all the same. Submit the job again")
    end
    shell.log_error(message)
end

-- Take the listed GPUs out of `held`, which is what holding.lua returns, and return their ids in R.
return function(list, held, info, rank)
    -- An admin who writes a job's R by hand may mean to test the GPU.
    if util.get(info.jobspec, "attributes", "system", "alloc-bypass") then return {} end

    local is_held = util.to_set(held.r_lite_ids)
    local out = {}
    for _, gpu in ipairs(list) do
        if is_held[gpu.id] then table.insert(out, gpu) end
    end
    if #held.r_lite_ids - #out < gpus_asked_for(held, rank) then
        for _, gpu in ipairs(out) do warn_or_end(gpu, info, rank) end
        return {}
    end

    local ids = {}
    for position, gpu in ipairs(out) do
        ids[position] = gpu.id
        missing_gpus.log(rank.name, gpu.id, gpu.reason)
    end
    local is_withheld = util.to_set(ids)
    local gpus = {}
    for _, gpu in ipairs(held.gpus) do
        if not is_withheld[gpu.id_in_r] then table.insert(gpus, gpu) end
    end
    -- `allocated_gpus` stays, since a device cgroup still lets all of R's GPUs through.
    held.gpus = gpus
    held.r_lite_ids = util.without(held.r_lite_ids, ids)
    if is_withheld[held.unknown_id] then held.unknown_id = nil end
    return ids
end
