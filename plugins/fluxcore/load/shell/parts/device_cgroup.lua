-- Work out whether the job runs in a device cgroup, and which GPUs that lets it open.
--
-- `held` is what holding.lua returns, `info` is shell.info, and `rank` is shell.rankinfo.

local node = require "rverify.node"
local util = require "rverify.util"

local device_cgroup = {}

-- Return the fields of `MapperState` in mapper_state.py, or nil if rverify's sdexec-mapper module is not running.
local function read_mapper_state()
    local file = io.open((require "rverify.mapper_state_file"))
    if not file then return nil end
    local text = file:read("*a")
    file:close()
    return { constrained = text:match("constrained=(%a+)") == "true", problem = text:match("\nproblem=([^\n]*)") }
end

local mapper = read_mapper_state()
-- The mapper follows a reload of Flux's configuration. `node` has it as it was when the broker started.
local is_configured = (mapper or node).constrained
local announced = os.getenv("FLUX_EXEC_CONSTRAINED_RESOURCES") or "" -- by Flux after 0.88

device_cgroup.confines_job = is_configured or (announced ~= "" and announced ~= "0")

-- Return the ids of the GPUs that the job can open, in ascending order, or nil if no device cgroup is in its way.
function device_cgroup.accessible_ids(held)
    if not device_cgroup.confines_job then return node.accessible end
    local ids = {}
    local is_listed = {}
    for _, gpu in ipairs(held.allocated_gpus) do
        for _, id in ipairs(gpu.same_device_files) do
            if not is_listed[id] then table.insert(ids, id) end
            is_listed[id] = true
        end
    end
    return ids
end

-- Return why the job's device cgroup denies it a GPU that it shares, or nil if it denies none.
function device_cgroup.why_denied(held, info, rank)
    if not is_configured then return nil end
    local is_in_r_lite = util.to_set(held.r_lite_ids)
    for _, gpu in ipairs(held.gpus) do
        if not is_in_r_lite[gpu.id_in_r] then
            if not mapper then return node.mapper.not_our_module end
            if mapper.problem then return mapper.problem end
            local property = node.mapper.property_prefix .. util.integer_text(gpu.id_in_r)
            local ranks = util.get(info.R, "execution", "properties", property) or ""
            if not util.idset_contains(ranks, rank.broker_rank) then
                return ("its R lacks %s, as if it was placed before device cgroups were turned on"):format(property)
            end
        end
    end
    return nil
end

return device_cgroup
