-- Give each task its GPUs and NICs. No Python starts here: the broker has left a table of this node's devices beside
-- its socket, and the scheduler has put the job's shares in R. The variables are those of rverify/binding.

if _G.rverify_loaded then return end
_G.rverify_loaded = true

local function load_node()
    local folder = (os.getenv("FLUX_URI") or ""):match("^local://(.*)/[^/]*$")
    local chunk = folder and loadfile(("%s/rverify-%d.lua"):format(folder, shell.rankinfo.broker_rank))
    return chunk and chunk()
end

local node = load_node()
if not node then return end
if node.version ~= 1 then shell.die("rverify: this broker was started by another version of rverify; restart it") end

-- The CPUs of a simulated node do not exist here.
if node.simulated and shell.options["cpu-affinity"] == nil then shell.options["cpu-affinity"] = "off" end

local affinity = shell.options["gpu-affinity"]
if affinity == "off" then return end

local function parse_ids(text)
    local ids = {}
    for first, last in (type(text) == "string" and text or ""):gmatch("(%d+)%-?(%d*)") do
        for id = tonumber(first), tonumber(last) or tonumber(first) do ids[#ids + 1] = id end
    end
    return ids
end

local function field(value, ...)
    for _, key in ipairs({ ... }) do
        value = type(value) == "table" and value[key] or nil
    end
    return value
end

-- This rank's entry in R.scheduling. A host has one for each of its brokers, in rank order.
local function load_share(info, rank)
    local entries = field(info.R, "scheduling", "rverify", "hosts", rank.name)
    local position = 1
    for other = 0, (entries and #entries > 1) and rank.id - 1 or -1 do
        if shell.get_rankinfo(other).name == rank.name then position = position + 1 end
    end
    return field(entries, position, "gpus") or {}
end

-- The job's GPUs on this node, in id order, each with its part of the share.
local function load_gpus(info, rank, constrained)
    local shares, held = {}, {}
    for _, id in ipairs(parse_ids(rank.resources.gpus)) do shares[id] = {} end
    for _, share in ipairs(load_share(info, rank)) do
        if share.sessions and constrained then
            shell.die("rverify: a shared GPU is not in R_lite, so this instance's device cgroup would deny it. "
                .. "Ask for whole GPUs")
        end
        if share.sessions or shares[share.id] then shares[share.id] = share end
    end
    for _, gpu in ipairs(node.gpus) do
        if shares[gpu.id] then held[#held + 1] = setmetatable({ share = shares[gpu.id] }, { __index = gpu }) end
        shares[gpu.id] = nil
    end
    if next(shares) and #node.gpus > 0 then
        shell.die(("rverify: GPU %d is allocated but not in this node's topology. See: rverify check"):format(next(shares)))
    end
    return held, next(shares) == nil
end

-- Under a device cgroup each runtime counts only the GPUs that open, some of which may be another instance's.
local function runtime_indexes(accessible)
    local indexes = {}
    for _, gpu in ipairs(node.gpus) do
        indexes[gpu.id] = accessible and 0 or gpu.index
        for _, id in ipairs(accessible or {}) do
            if gpu.id - gpu.index <= id and id < gpu.id then indexes[gpu.id] = indexes[gpu.id] + 1 end
        end
    end
    return indexes
end

-- Tasks first take GPUs next to their cores, then what is left. With more tasks than GPUs, they share evenly.
local function distribute(gpus, cores, ntasks)
    local given, users = {}, {}
    for task_id = 1, ntasks do given[task_id] = {} end
    local turns = math.max(ntasks, #gpus)
    local function is_near(gpu, task_id)
        local first = math.floor((task_id - 1) * #cores / ntasks) + 1
        for at = first, math.max(math.floor(task_id * #cores / ntasks), first) do
            if gpu.cores[cores[at]] then return true end
        end
        return false
    end
    local function deal(most_per_task, most_per_gpu, near_only)
        for task_id = 1, ntasks do
            while turns > 0 and #given[task_id] < most_per_task do
                local best
                for _, gpu in ipairs(gpus) do
                    local count = users[gpu] or 0
                    if count < most_per_gpu and (not best or count < (users[best] or 0))
                        and (not near_only or is_near(gpu, task_id)) then best = gpu end
                end
                if not best then break end
                table.insert(given[task_id], best)
                users[best], turns = (users[best] or 0) + 1, turns - 1
            end
        end
    end
    local per_task, per_gpu = math.max(math.floor(#gpus / ntasks), 1), math.ceil(ntasks / math.max(#gpus, 1))
    for _, most in ipairs({ per_task, #gpus > ntasks and per_task + 1 or per_task }) do
        deal(most, per_gpu, true)
        deal(most, per_gpu, false)
    end
    for _, own in ipairs(given) do table.sort(own, function(a, b) return a.id < b.id end) end
    return given
end

local function join(gpus, text)
    local parts = {}
    for position, gpu in ipairs(gpus) do parts[#parts + 1] = text(gpu, position - 1) end
    return #parts > 0 and table.concat(parts, ",") or nil
end

local function set_nvidia(env, gpus, index)
    local by_uuid = join(gpus, function(gpu) return gpu.mig end)
    env.CUDA_VISIBLE_DEVICES = join(gpus, by_uuid and function(gpu) return gpu.uuid end or index) or "-1"
    env.CUDA_DEVICE_ORDER = "PCI_BUS_ID"
    local percent = 100
    for _, gpu in ipairs(gpus) do
        local share = gpu.share
        if share.sessions then percent = math.min(percent, math.ceil(100 * share.sessions / share.max_sessions)) end
    end
    env.CUDA_MPS_ACTIVE_THREAD_PERCENTAGE = percent < 100 and ("%d"):format(percent) or nil
    env.CUDA_MPS_PINNED_DEVICE_MEM_LIMIT = join(gpus, function(gpu, position)
        local share = gpu.share
        return share.sessions and share.memory and ("%d=%dM"):format(position, math.ceil(share.memory / 2 ^ 20)) or nil
    end)
end

-- The scheduler's choice; or, under another scheduler, what --gpu-max-hca asks for.
local function set_nics(env, gpus, max_hca)
    local seen, lists = {}, { openfabrics = {}, slingshot = {} }
    local most = type(max_hca) == "number" and max_hca
    for _, gpu in ipairs(gpus) do
        local names = gpu.share.nics or (max_hca == "closest" and gpu.closest or most and gpu.nics or {})
        for at = 1, math.min(#names, most or #names) do
            local nic = node.nics[names[at]]
            if nic and not seen[nic] then
                seen[nic] = true
                table.insert(lists[nic.kind], nic.device)
            end
        end
    end
    env.UCX_NET_DEVICES = join(lists.openfabrics, tostring)
    env.NCCL_IB_HCA = env.UCX_NET_DEVICES and "=" .. env.UCX_NET_DEVICES
    env.FI_CXI_DEVICE_NAME = join(lists.slingshot, tostring)
end

local STACKED = { HIP_VISIBLE_DEVICES = true, CUDA_VISIBLE_DEVICES = true, GPU_DEVICE_ORDINAL = true }

-- Variable names to values; false unsets.
local function environment(gpus, indexes, max_hca)
    local env, of = {}, {}
    local function index(gpu) return ("%d"):format(indexes[gpu.id]) end
    for _, vendor in ipairs(node.vendors) do of[vendor] = {} end
    for _, gpu in ipairs(gpus) do
        local name = gpu.share.variable
        local value = gpu.vendor == "amd" and STACKED[name] and ("%d"):format(#of.amd) or index(gpu)
        if name then env[name] = env[name] and env[name] .. "," .. value or value end
        table.insert(of[gpu.vendor], gpu)
    end
    if of.nvidia or #gpus == 0 then set_nvidia(env, of.nvidia or {}, index) end
    if of.amd then
        env.ROCR_VISIBLE_DEVICES = join(of.amd, index) or "-1"
        if env.CUDA_VISIBLE_DEVICES then
            env.HIP_VISIBLE_DEVICES = join(of.amd, function(_, position) return position end)
        end
        for name in pairs(STACKED) do env[name] = env[name] or false end
    end
    if of.intel then
        env.ZE_AFFINITY_MASK = join(of.intel, index) or "9999"
        env.ZE_FLAT_DEVICE_HIERARCHY = node.intel_hierarchy
        env.ZE_ENABLE_PCI_ID_DEVICE_ORDER = "1"
    end
    set_nics(env, gpus, max_hca)
    return env
end

-- gpu-affinity=map:LIST names GPUs by id, and Flux has put this task's in the mask.
local function mapped(gpus)
    local by_id, chosen = {}, {}
    for _, gpu in ipairs(gpus) do by_id[gpu.id] = gpu end
    for _, id in ipairs(parse_ids(task.getenv("CUDA_VISIBLE_DEVICES"))) do
        chosen[#chosen + 1] = by_id[id] or shell.die(("rverify: gpu-affinity maps GPU %d, which the job lacks"):format(id))
    end
    return chosen
end

local info, rank = shell.info, shell.rankinfo
local flag = os.getenv("FLUX_EXEC_CONSTRAINED_RESOURCES")
local constrained = node.constrained or (flag ~= nil and flag ~= "" and flag ~= "0")
local gpus, all_known = load_gpus(info, rank, constrained)
if not all_known then return end -- hwloc sees no GPU on this node, so Flux's own mask is the best there is

local accessible = constrained and parse_ids(rank.resources.gpus) or node.accessible
local indexes = runtime_indexes(accessible)
local max_hca = field(info.jobspec, "attributes", "system", "rverify", "max_hca")
local per_task = affinity == "per-task" and distribute(gpus, parse_ids(rank.resources.cores), rank.ntasks)

local function bind_task()
    local own = per_task and per_task[task.info.localid + 1] or tostring(affinity):match("^map:") and mapped(gpus) or gpus
    local env = environment(own, indexes, max_hca)
    env.RVERIFY_ACCESSIBLE_GPUS = accessible and table.concat(accessible, ",") or false
    for name, value in pairs(env) do
        if value then task.setenv(name, value) else task.unsetenv(name) end
    end
end

plugin.register { name = "rverify", handlers = { { topic = "task.init", fn = bind_task } } }
