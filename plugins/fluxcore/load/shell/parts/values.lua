-- Helpers for ids and decoded JSON.

local values = {}

-- "0-2,5" gives {0, 1, 2, 5}.
function values.ids(text)
    local ids = {}
    for first, last in (type(text) == "string" and text or ""):gmatch("(%d+)%-?(%d*)") do
        for id = tonumber(first), tonumber(last) or tonumber(first) do ids[#ids + 1] = id end
    end
    return ids
end

function values.has_id(text, id)
    for first, last in text:gmatch("(%d+)%-?(%d*)") do
        if tonumber(first) <= id and id <= (tonumber(last) or tonumber(first)) then return true end
    end
    return false
end

function values.set(list)
    local set = {}
    for _, item in ipairs(list) do set[item] = true end
    return set
end

-- The value at a path of keys, or nil.
function values.field(value, ...)
    for _, key in ipairs({ ... }) do
        value = type(value) == "table" and value[key] or nil
    end
    return value
end

function values.starts_an_instance(jobspec)
    local command = values.field(jobspec, "tasks", 1, "command")
    local line = type(command) == "table" and table.concat(command, " ") or tostring(command)
    local is_batch = values.field(jobspec, "attributes", "system", "batch")
    return is_batch or line:find("flux[%s%-]+broker") or line:find("flux%s+start")
end

return values
