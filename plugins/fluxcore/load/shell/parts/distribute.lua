-- Divide a node's GPUs among its tasks, so that as many tasks as possible get the GPUs nearest to their cores.

local function distance(gpu, cores)
    for ring, near in ipairs(gpu.rings) do
        for _, core in ipairs(cores) do
            if near[core] then return ring end
        end
    end
    return #gpu.rings + 1
end

-- How many tasks may use each GPU. R says how many slots were placed on one that is shared.
local function seats_of(gpus, turns, round)
    local seats, total = {}, 0
    for _, gpu in ipairs(gpus) do total = total + (gpu.share.slots or 1) end
    for _, gpu in ipairs(gpus) do
        seats[gpu] = turns > #gpus and round(turns * (gpu.share.slots or 1) / total) or 1
    end
    return seats
end

-- `task_cores` has a list of core ids for each task. Each task gets `each` GPUs; if that is nil, all are given out.
-- Returns a list of GPUs for each task.
return function(gpus, task_cores, each)
    local turns = each and math.min(each, #gpus) * #task_cores or math.max(#task_cores, #gpus)
    local tasks, users, farthest, seats = {}, {}, 0, nil
    local even = math.floor(turns / #task_cores)
    for _, gpu in ipairs(gpus) do users[gpu] = {} end
    for at, cores in ipairs(task_cores) do
        tasks[at] = { has = {}, count = 0, distance = {}, in_order = {} }
        for position = (at - 1) * even + 1, math.min(at * even, #gpus) do tasks[at].in_order[gpus[position]] = true end
        for _, gpu in ipairs(gpus) do
            tasks[at].distance[gpu] = distance(gpu, cores)
            farthest = math.max(farthest, tasks[at].distance[gpu])
        end
    end

    -- The less used GPU; and of equals, the one that the task would get from Flux, which deals them in order.
    local function is_better(task, gpu, other)
        if #users[gpu] ~= #users[other] then return #users[gpu] < #users[other] end
        return task.in_order[gpu] and not task.in_order[other]
    end

    -- Give the task one more GPU within reach. If all are taken, one of their users may move to another that is
    -- as near, or `at_any_cost` to any other.
    local function seat(task, reach, tried, at_any_cost)
        local best
        for _, gpu in ipairs(gpus) do
            local is_open = not task.has[gpu] and task.distance[gpu] <= reach and #users[gpu] < seats[gpu]
            if is_open and (not best or is_better(task, gpu, best)) then best = gpu end
        end
        if best then
            table.insert(users[best], task)
            task.has[best] = true
            return true
        end
        for _, gpu in ipairs(gpus) do
            if not tried[gpu] and not task.has[gpu] and task.distance[gpu] <= reach then
                tried[gpu] = true
                for at, user in ipairs(users[gpu]) do
                    if seat(user, at_any_cost and farthest or user.distance[gpu], tried, at_any_cost) then
                        users[gpu][at], user.has[gpu], task.has[gpu] = task, nil, true
                        return true
                    end
                end
            end
        end
        return false
    end

    -- One GPU at a time, so that no task takes a second near one before each has had its first.
    local function deal(most)
        for reach = 1, farthest + 1 do
            local tried = {} -- a GPU whose users could not move stays so until some task is seated
            for _, task in ipairs(tasks) do
                if turns > 0 and task.count < most and seat(task, reach, tried, reach > farthest) then
                    task.count, turns, tried = task.count + 1, turns - 1, {}
                end
            end
        end
    end

    -- Every GPU gets its even part of the tasks before any gets one more.
    for _, seating in ipairs({ seats_of(gpus, turns, math.floor), seats_of(gpus, turns, math.ceil) }) do
        seats = seating
        for most = 1, (each or turns == #tasks) and even or even + 1 do deal(most) end
    end

    local given = {}
    for at, task in ipairs(tasks) do
        given[at] = {}
        for _, gpu in ipairs(gpus) do
            if task.has[gpu] then table.insert(given[at], gpu) end
        end
    end
    return given
end
