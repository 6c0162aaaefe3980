-- Give each task its GPUs and NICs. No Python starts here: the broker has joined these files to a table of this
-- node's devices and rules, and the scheduler has put the job's shares in R.

local node = require "rverify.node"
local values = require "rverify.values"

local FLUX_MASK = "CUDA_VISIBLE_DEVICES" -- what Flux itself sets, for every vendor

local inherited = #node.gpus > 0 and shell.getenv() -- before Flux writes its mask there
local held, job, bind_task

local function is_in_device_cgroup()
    local announced = os.getenv("FLUX_EXEC_CONSTRAINED_RESOURCES") or ""
    return node.constrained or (announced ~= "" and announced ~= "0")
end

-- Whether the mask that Flux sets, which lists R's ids, selects the GPUs that the job holds.
local function flux_mask_serves()
    if not held or (#held.gpus == 0 and not held.unknown) then return true end
    if held.is_shared or node.accessible or (#held.gpus > 0 and is_in_device_cgroup()) then return false end
    for _, gpu in ipairs(held.gpus) do
        if gpu.fixed_entry or gpu.index ~= gpu.id_in_r then return false end
    end
    for _, vendor in ipairs(node.rules.vendors) do
        local reads_it = vendor.mask == FLUX_MASK or (vendor.borrowed == FLUX_MASK and not shell.getenv(vendor.mask))
        if not reads_it then return false end
    end
    return true
end

local function leave_to_flux(cause, log)
    bind_task = nil
    if not flux_mask_serves() then
        shell.die(("rverify: %s. Flux's own mask would not select this job's GPUs. See: rverify check"):format(cause))
    end
    log(("rverify: %s. The job keeps the environment that Flux gives it"):format(cause))
end

local function guarded(handler)
    return function()
        local done, fault = pcall(handler)
        if not done then leave_to_flux(tostring(fault), shell.log_error) end
    end
end

-- `target` is `shell` or `task`. Nothing is set until all of it has been worked out.
local function export(target, gpus)
    local env = require "rverify.environment" (node, gpus, job)
    local ids = {}
    for at, gpu in ipairs(gpus) do ids[at] = ("%d"):format(gpu.id) end
    env[node.accessible_variable] = job.accessible and table.concat(job.accessible, ",") or false
    env[node.task_variable] = #gpus < #held.gpus and table.concat(ids, ",") or false
    for name, value in pairs(env) do
        if value then target.setenv(name, value) else target.unsetenv(name) end
    end
end

-- A job that holds a node whole has all of its MIG instances, and CUDA uses one only alone. So a task gets the whole
-- cards among its GPUs or, if there are none, the instances go round the tasks. A child instance divides them itself.
local function usable_together(gpus, localid)
    local cards, instances = {}, {}
    for _, gpu in ipairs(gpus) do table.insert(gpu.only_alone and instances or cards, gpu) end
    if #instances == 0 or values.starts_an_instance(shell.info.jobspec) then return gpus end
    return #cards > 0 and cards or { instances[localid % #instances + 1] }
end

local function export_to_task(gpus) export(task, usable_together(gpus, task.info.localid)) end

-- gpu-affinity=map:LIST names GPUs by id, and Flux has put this task's in its mask.
local function mapped_gpus()
    local by_id, chosen = {}, {}
    for _, gpu in ipairs(held.gpus) do by_id[gpu.id_in_r] = gpu end
    for at, id in ipairs(values.ids(task.getenv(FLUX_MASK))) do
        chosen[at] = by_id[id] or shell.die(("rverify: gpu-affinity maps GPU %d, which the job lacks"):format(id))
    end
    return chosen
end

local function bind(info, rank, affinity)
    local max_hca = values.field(info.jobspec, "attributes", "system", "rverify", "max_hca")
    job = { accessible = is_in_device_cgroup() and held.whole or node.accessible, max_hca = max_hca }
    job.inherited, job.slots_per_task = inherited, math.max(math.floor(held.slots / rank.ntasks), 1)
    if held.has_spare_slot then job.slots_per_task = 1 end
    local function nearest(ntasks, each)
        local own = { ntasks = ntasks, resources = rank.resources }
        local cores = require "rverify.task_cores" (node, own, ntasks == rank.ntasks and shell.options["cpu-affinity"])
        return require "rverify.distribute" (held.gpus, cores, each)
    end
    local per_slot = held.per_slot or 0
    if affinity == "per-task" then
        local slots_share_gpus = held.is_shared and per_slot * rank.ntasks > #held.gpus
        local given = nearest(rank.ntasks, (held.has_spare_slot or slots_share_gpus) and per_slot or nil)
        bind_task = function() export_to_task(given[task.info.localid + 1]) end
    elseif affinity:match("^map:") then
        bind_task = function() export(task, mapped_gpus()) end
    else
        local gpus = held.has_spare_slot and nearest(1, per_slot * rank.ntasks)[1] or held.gpus
        if #usable_together(gpus, 0) < #gpus then
            bind_task = function() export_to_task(gpus) end
        else
            export(shell, gpus)
        end
    end
end

-- The shell keeps the first rankinfo that any plugin reads, and before shell.init that lacks the taskmap.
local function start()
    local info, affinity = shell.info, tostring(shell.options["gpu-affinity"])
    if affinity ~= "off" then
        local rank = shell.rankinfo
        held = require "rverify.holding" (node, info, rank)
        for _, gpu in ipairs(held.gpus) do -- another scheduler cannot keep a job off one GPU
            if gpu.finding then shell.log_error("rverify: " .. gpu.finding) end
        end
        if held.is_shared and is_in_device_cgroup() then
            shell.die("rverify: a shared GPU is not in R_lite, so this instance's device cgroup would deny it. "
                .. "Ask for whole GPUs")
        elseif held.unknown then
            leave_to_flux(("GPU %d is allocated but not in this node's topology"):format(held.unknown), shell.debug)
        elseif #node.rules.vendors > 0 then
            bind(info, rank, affinity)
        end
    end
    local done, fault = pcall(require "rverify.children", node.loading, info.jobspec)
    if not done then shell.log_error("rverify: a child instance may start without the plugins: " .. tostring(fault)) end
end

-- The CPUs of a simulated node do not exist here.
if node.simulated and shell.options["cpu-affinity"] == nil then shell.options["cpu-affinity"] = "off" end

plugin.register {
    name = "rverify",
    handlers = {
        { topic = "shell.init", fn = guarded(start) },
        { topic = "task.init", fn = guarded(function() return bind_task and bind_task() end) },
    },
}
