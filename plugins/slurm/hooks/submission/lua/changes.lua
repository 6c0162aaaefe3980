-- Find out whether slurm.conf or gres.conf has changed since the table was made, in a way that bears on it.
--
-- Slurm shows a script nothing of its nodes, so this reads the files. It runs only when a job is about to be refused.

local cluster = require "rverify.table"
local hostlist = require "rverify.hostlist"
local nodes = require "rverify.nodes"

local changes = {}

local FOLDER = debug.getinfo(1, "S").source:match("^@(.*/)") or "" -- Slurm loads this script from beside slurm.conf
local MAX_INCLUDE_DEPTH = 50
local CHECKSUM_MODULUS = 2147483647

-- Add a file's lines to `lines`, without comments and with its Includes followed. Return false if one cannot be read.
local function read_lines(path, lines, depth)
    local file = depth <= MAX_INCLUDE_DEPTH and io.open(path:sub(1, 1) == "/" and path or FOLDER .. path)
    if not file then return false end
    local text = file:read("*a") or ""
    file:close()

    local joined = text:gsub("#[^\n]*", ""):gsub("\\[ \t\r]*\n", "")
    for line in joined:gmatch("[^\n]+") do
        local included = line:match("^%s*[Ii][Nn][Cc][Ll][Uu][Dd][Ee]%s+(%S+)%s*$")
        if not included then
            table.insert(lines, line)
        elseif not read_lines(included:gsub("%%c", function() return cluster.name end), lines, depth + 1) then
            return false
        end
    end
    return true
end

local function value_of(line, key) return (" " .. line:lower()):match("%s" .. key .. '%s*=%s*"?([^%s"]*)') end

-- Tell whether a node that the table has now has another Gres=, or whether shards may now be spread over GPUs.
local function slurm_conf_has_changed()
    local lines = {}
    if not read_lines(cluster.conf_name, lines, 0) then return true end
    local default_gres = ""
    local spreads_shares = false
    for _, line in ipairs(lines) do
        local first_key = (line:match("^%s*(%a+)") or ""):lower()
        if first_key == "nodename" and value_of(line, "nodename") == "default" then
            default_gres = value_of(line, "gres") or default_gres
        elseif first_key == "nodename" then
            local gres = value_of(line, "gres") or default_gres
            for host in pairs(hostlist.expand(line:match('=%s*"?([^%s"]*)') or "") or {}) do
                local group = nodes.group_by_host[host]
                if group and group.gres ~= gres then return true end
            end
        elseif first_key ~= "partitionname" and value_of(line, "selecttypeparameters") then
            spreads_shares = line:lower():find("multiple_sharing_gres_pj", 1, true) ~= nil
        end
    end
    return spreads_shares ~= cluster.spreads_shares
end

local checked_text
local checked_sum

-- Return the checksum of gres.conf without its comments and spaces, as `gres_checksum` in ../table.py does.
local function gres_checksum()
    local lines = {}
    read_lines("gres.conf", lines, 0)
    local text = table.concat(lines):gsub("%s+", "")
    if text ~= checked_text then
        checked_sum = 0
        for index = 1, #text do checked_sum = (checked_sum * 257 + text:byte(index)) % CHECKSUM_MODULUS end
        checked_text = text
    end
    return checked_sum
end

-- Return the name of a file that no longer agrees with the table, or nil.
function changes.changed_file()
    if slurm_conf_has_changed() then return cluster.conf_name end
    if gres_checksum() ~= cluster.gres_checksum then return "gres.conf" end
    return nil
end

return changes
