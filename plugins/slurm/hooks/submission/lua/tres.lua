-- Read and write a job's lists of TRES, such as "gres/gpu:a100:2,gres/nic:1" or "cpu=2,gres/vram=4G".
--
-- Before 23.11 the prefix is "gres:". An entry has its `text`, and a GRES also `name`, `type` and `count`. The count of
-- vram is in bytes, or nil if it is no size, and `size` is that count as the user wrote it.
--
-- Shards that were made from vram can be followed by a note of the request: "gres/shard:20,gres/vram:20G@a100:0". Slurm
-- passes over an entry whose count is 0. To `parse`, the two together are the request again.

local tres = {}

local POWERS = { k = 1, m = 2, g = 3, t = 4, p = 5 }
local PREFIXES = { "K", "M", "G", "T", "P" }
local MAX_AMOUNT_LENGTH = 32 -- the time that a pattern takes grows with the square of this

-- Return the number in a text such as 4, 2K or 1.5GiB, or nil. As in Slurm, 2K and 2KiB are 2048, and 2KB is 2000.
local function parse_amount(text)
    if #text > MAX_AMOUNT_LENGTH then return nil end
    local digits, unit = text:lower():match("^(%d+%.?%d*)(%a*)$")
    if not digits then return nil end
    local amount = tonumber(digits) + 0.0 -- an integer would wrap around in Lua 5.3
    if unit == "" then return amount end
    local power = POWERS[unit:sub(1, 1)]
    local base = ({ [""] = 1024, ib = 1024, b = 1000 })[unit:sub(2)]
    return power and base and amount * base ^ power
end

local function parse_entry(text)
    local prefix, name, rest = text:match("^(gres[:/])([^:=]+)(.*)$")
    local entry = { text = text, prefix = prefix, name = name, separator = ":" }
    if not prefix then return entry end

    local before, separator, last = rest:match("^(.*)([:=])([^:=]*)$")
    local count = last and parse_amount(last)
    if count and name ~= "vram" and last:find(".", 1, true) then count = nil end -- to Slurm, 1.5 is a type
    if count then
        entry.count = count
        entry.size = last
        entry.separator = separator
        entry.type = before:match("^:(.+)$")
    elseif name ~= "vram" then
        entry.count = 1
        entry.type = rest:match("^:(.+)$")
    end
    return entry
end

-- Return the request that a note records, or nil if the entry is not a note.
local function noted_request(entry)
    if entry.name ~= "vram" or entry.count ~= 0 or not entry.type then return nil end
    local size, gpu_type = entry.type:match("^([^@]*)@?(.*)$")
    if not parse_amount(size) then return nil end
    local type_part = gpu_type == "" and "" or ":" .. gpu_type
    return parse_entry(entry.prefix .. "vram" .. type_part .. entry.separator .. size)
end

-- Return the entries of a list, which may be nil, as Slurm reads them.
function tres.parse_as_written(list)
    local entries = {}
    for text in (list or ""):gmatch("[^,]+") do table.insert(entries, parse_entry(text)) end
    return entries
end

-- Return the entries of a list, with the request in place of shards that have a note.
function tres.parse(list)
    local entries = {}
    for _, entry in ipairs(tres.parse_as_written(list)) do
        local request = noted_request(entry)
        if request and #entries > 0 and entries[#entries].name == "shard" then
            entries[#entries] = request
        else
            table.insert(entries, entry)
        end
    end
    return entries
end

function tres.join(entries)
    local texts = {}
    for index, entry in ipairs(entries) do texts[index] = entry.text end
    return table.concat(texts, ",")
end

function tres.is_vram(entry) return entry.name == "vram" and entry.count ~= 0 end

-- Return the entry that replaces a request for vram. `shards` has a `count`, and may have a `type`.
function tres.shards_entry(request, shards, with_note)
    local type_part = shards.type and ":" .. shards.type or ""
    local count = string.format("%.0f", shards.count)
    local entry = parse_entry(request.prefix .. "shard" .. type_part .. request.separator .. count)
    if with_note then
        local note = request.size .. (request.type and "@" .. request.type or "")
        entry.text = string.format("%s,%svram:%s%s0", entry.text, request.prefix, note, request.separator)
    end
    return entry
end

-- Write a size for people. It is rounded down, so that asking for it succeeds.
function tres.format_size(bytes)
    local power = 1
    while power < #PREFIXES and bytes >= 1024 ^ (power + 1) do power = power + 1 end
    local tenths = math.floor(bytes / 1024 ^ power * 10)
    return string.format("%.1f", tenths / 10):gsub("%.0$", "") .. PREFIXES[power]
end

return tres
