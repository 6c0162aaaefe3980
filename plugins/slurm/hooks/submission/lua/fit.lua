-- Say why a request for GPUs, shards or MPS shares would not fit even on empty nodes.
--
-- watch/never.py has the same rules, for `rverify why`. A need is the least that a job must have of one GRES:
--   name, type  gpu, shard or mps, and the GPUs' type or nil
--   nodes       how many nodes
--   each        how many of the GRES on each of them
--   total       how many in all

local cluster = require "rverify.table"

local fit = {}

fit.NOUNS = { gpu = "GPU", shard = "shard", mps = "MPS share" }

-- Write a count and a noun, as in "1 GPU" or "1,024 shards".
local function plural(count, noun)
    local digits = string.format("%.0f", count):reverse():gsub("%d%d%d", "%0,"):reverse():gsub("^,", "")
    return digits .. " " .. noun .. (count == 1 and "" or "s")
end

-- A GPU without a type may get one from AutoDetect, so it is left to Slurm to refuse a job for it.
local function may_have_type(gpu, gpu_type)
    return not gpu_type or not gpu.type or gpu.type:lower() == gpu_type:lower()
end

local function needs_one_gpu(need) return need.name ~= "gpu" and not cluster.spreads_shares end

-- Return how much of a need's GRES one job can have on a node of this group.
function fit.capacity(group, need)
    local capacity = 0
    for _, gpu in ipairs(group.gpus) do
        if may_have_type(gpu, need.type) then
            local amount = need.name == "gpu" and 1 or gpu[need.name]
            capacity = needs_one_gpu(need) and math.max(capacity, amount) or capacity + amount
        end
    end
    return capacity
end

local function why_not_in(pool, need)
    local noun = (need.type and need.type .. " " or "") .. fit.NOUNS[need.name]
    local holder = needs_one_gpu(need) and "GPU" or "node"
    local wanted = string.format("%s on one %s", plural(need.each, noun), holder)

    local largest = 0
    local fitting_nodes = 0
    local total = 0
    for group, count in pairs(pool.counts) do
        local capacity = fit.capacity(group, need)
        largest = math.max(largest, capacity)
        if capacity >= need.each then
            fitting_nodes = fitting_nodes + count
            total = total + count * capacity
        end
    end

    if largest == 0 then return string.format("it wants %s, and %s has none", plural(need.each, noun), pool.place) end
    if fitting_nodes == 0 then
        return string.format("it wants %s, and no %s in %s has more than %d", wanted, holder, pool.place, largest)
    end
    for host, group in pairs(pool.required) do
        local capacity = fit.capacity(group, need)
        if capacity < need.each then
            return string.format("it wants %s of %s, which can give %d", wanted, host, capacity)
        end
    end
    if fitting_nodes < need.nodes then
        local nodes = plural(need.nodes, "node")
        local each = plural(need.each, noun) .. (needs_one_gpu(need) and " on one GPU" or "")
        return string.format("it wants %s with %s, and %s has %d", nodes, each, pool.place, fitting_nodes)
    end
    if total < need.total then
        return string.format("it wants %s in all, and %s can give %d", plural(need.total, noun), pool.place, total)
    end
    return nil
end

-- Return why the needs fit in none of the pools, or nil if they fit in one. Only the nodes in the table are counted.
function fit.why_never(pools, needs)
    local reasons = {}
    for _, pool in ipairs(pools) do
        local reason
        for _, need in ipairs(needs) do reason = reason or why_not_in(pool, need) end
        if not reason then return nil end
        table.insert(reasons, reason)
    end
    return table.concat(reasons, "; ")
end

return fit
