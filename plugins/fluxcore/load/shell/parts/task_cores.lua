-- The cores that Flux's cpu-affinity binds each task to. Flux binds after the fork, too late to be asked.

local values = require "rverify.values"

-- hwloc sorts siblings by their first remaining CPU, so restriction can reorder cores. See Topology.nested_order.
local function in_restricted_order(cores)
    local first_cpu = {}
    for _, core in ipairs(cores) do
        for _, step in ipairs(core.branch) do first_cpu[step] = math.min(first_cpu[step] or math.huge, core.pus[1]) end
    end
    table.sort(cores, function(a, b)
        for depth = 1, math.min(#a.branch, #b.branch) do
            local of_a, of_b = first_cpu[a.branch[depth]], first_cpu[b.branch[depth]]
            if of_a ~= of_b then return of_a < of_b end
        end
        return a.id < b.id
    end)
    return cores
end

-- As hwloc_distrib: each core weighs its CPUs, and one that starts no task's share joins the task before it.
local function dealt_out(cores, ntasks)
    local tasks, total, dealt = {}, 0, 0
    for task = 1, ntasks do tasks[task] = {} end
    for _, core in ipairs(cores) do total = total + #core.pus end
    for _, core in ipairs(cores) do
        local before = math.ceil(dealt * ntasks / total)
        dealt = dealt + #core.pus
        local last = math.ceil(dealt * ntasks / total)
        for task = math.min(before + 1, last), last do table.insert(tasks[task], core.id) end
    end
    return tasks
end

-- A list such as 0-3,8 or 4-, a taskset mask such as 0xf0, or hwloc's mask of 32-bit words, such as 0x1,,0xf0.
local function cpu_test(text)
    if text:sub(1, 2) ~= "0x" then
        local list = text:gsub("%-$", "-999999")
        return function(cpu) return values.has_id(list, cpu) end
    end
    local digits = ""
    for word in (text .. ","):gmatch("([^,]*),") do
        word = word:gsub("^0x", "")
        digits = digits .. ("0"):rep(8 - #word) .. word
    end
    return function(cpu)
        local at = #digits - math.floor(cpu / 4)
        local digit = at > 0 and tonumber(digits:sub(at, at), 16) or 0
        return math.floor(digit / 2 ^ (cpu % 4)) % 2 == 1
    end
end

local function mapped(node, map, ntasks)
    local tasks = {}
    for entry in map:gmatch("[^;]+") do
        local has_cpu, own = cpu_test(entry), {}
        for _, core in ipairs(node.cores) do
            for _, cpu in ipairs(core.pus) do
                if has_cpu(cpu) and own[#own] ~= core.id then table.insert(own, core.id) end
            end
        end
        if #tasks < ntasks then table.insert(tasks, own) end
    end
    local listed = #tasks
    for task = listed + 1, ntasks do tasks[task] = tasks[task - listed] or {} end
    return tasks
end

-- A list of core ids for each task. Tasks that are not bound one by one are taken to use the cores in order.
return function(node, rank, option)
    option = type(option) == "string" and option or "on"
    local map = option:match("map:(.*)")
    if map then return mapped(node, map, rank.ntasks) end
    local cores = {}
    for _, id in ipairs(values.ids(rank.resources.cores)) do cores[#cores + 1] = node.cores[id + 1] end
    return dealt_out(option:match("per%-task$") and in_restricted_order(cores) or cores, rank.ntasks)
end
