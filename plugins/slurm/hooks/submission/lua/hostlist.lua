-- Expand Slurm's hostlists, such as gpu[01-04,9],rack[1-2]n[1-8].

local hostlist = {}

-- A user's --nodelist is expanded inside slurmctld, so a slip in it must not take long.
local MAX_NAMES = 100000
local MAX_DIGITS = 9
local MAX_BRACKETS = 4 -- in one name

-- Return the numbers in brackets, as text: "08-10,3" gives 08, 09, 10 and 3. Return nil if they are malformed.
local function expand_ranges(ranges)
    local numbers = {}
    for range in ranges:gmatch("[^,]+") do
        local first, last = range:match("^(%d+)%-(%d+)$")
        first = first or range:match("^%d+$")
        last = last or first
        if not first or #first > MAX_DIGITS or #last > MAX_DIGITS then return nil end
        if #numbers + tonumber(last) - tonumber(first) > MAX_NAMES then return nil end
        for number = tonumber(first), tonumber(last) do
            table.insert(numbers, string.format("%0" .. #first .. "d", number))
        end
    end
    return numbers
end

-- Add the names of one entry to `names`, each after `prefix`. Return false if it is malformed or has too many.
local function add_names(names, prefix, entry)
    local before, ranges, after = entry:match("^([^%[]*)%[([^%]]*)%](.*)$")
    if not before then
        table.insert(names, prefix .. entry)
        return #names <= MAX_NAMES
    end
    local numbers = expand_ranges(ranges)
    if not numbers or #numbers == 0 then return false end
    for _, number in ipairs(numbers) do
        if not add_names(names, prefix .. before .. number, after) then return false end
    end
    return true
end

-- Return the set of the hosts in a list, or nil if it cannot be read.
function hostlist.expand(text)
    -- Hide the commas in brackets, so that the others divide the entries.
    local hidden = text:gsub("%[[^%[%]]*%]", function(brackets) return (brackets:gsub(",", ";")) end)
    local names = {}
    for entry in hidden:gmatch("[^,%s]+") do
        local _, bracket_count = entry:gsub("%[", "")
        if bracket_count > MAX_BRACKETS or not add_names(names, "", (entry:gsub(";", ","))) then return nil end
    end
    local hosts = {}
    for _, name in ipairs(names) do hosts[name] = true end
    return hosts
end

return hostlist
