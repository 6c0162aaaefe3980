-- The compute and memory limits of a job that shares its GPUs. As in binding/mps.py, an inherited one is never raised.

local function entries_of(mask)
    local entries = {}
    for entry in (mask .. ","):gmatch("%s*([^,]-)%s*,") do entries[#entries + 1] = entry end
    return entries
end

-- A limit holds for each process, so a task gets only its own slots' part of what the job has booked on the GPU.
local function own_part(amount, share, job)
    local slots = share.slots or 1
    return amount * math.min(job.slots_per_task, slots) / slots
end

local function compute_limit(gpus, inherited, job)
    local percent = 100
    for _, gpu in ipairs(gpus) do
        local share = gpu.share
        if share.sessions and share.caps_threads then
            percent = math.min(percent, math.ceil(100 * own_part(share.sessions, share, job) / share.max_sessions))
        end
    end
    local theirs = tonumber(inherited or "") or 0
    if percent < 100 then return 0 < theirs and theirs < percent and inherited or ("%d"):format(percent) end
end

-- MiB by mask entry. A cap goes by position in the mask, so it moves when the mask is narrowed.
local function inherited_caps(caps, mask)
    local by_entry, entries = {}, mask and entries_of(mask)
    for position, amount, unit in (caps or ""):gmatch("(%d+)=(%d+)([MGmg])") do
        local entry = not entries and position or entries[position + 1]
        if entry then by_entry[entry] = tonumber(amount) * (unit:upper() == "G" and 1024 or 1) end
    end
    return by_entry
end

local function memory_limit(gpus, mask, theirs, job)
    local caps = {}
    for at, entry in ipairs(entries_of(mask)) do
        local share = gpus[at].share
        local booked = share.sessions and (share.memory or 0) > 0 and math.ceil(own_part(share.memory, share, job) / 2 ^ 20)
        local cap = math.min(booked or math.huge, theirs[entry] or math.huge)
        if cap < math.huge then caps[#caps + 1] = ("%d=%.0fM"):format(at - 1, cap) end
    end
    return #caps > 0 and table.concat(caps, ",") or nil
end

-- `env` already has the vendor's mask, and `job.inherited` is the environment that the job was submitted with.
return function(env, vendor, gpus, job)
    local inherited, threads = job.inherited, vendor.compute_limit
    if threads then env[threads] = compute_limit(gpus, inherited[threads], job) end
    if vendor.memory_limit then
        local theirs = inherited_caps(inherited[vendor.memory_limit], inherited[vendor.mask])
        env[vendor.memory_limit] = memory_limit(gpus, env[vendor.mask], theirs, job)
    end
end
