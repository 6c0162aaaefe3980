-- In srun, turn vram into shards, because the request for a step does not pass through job_submit.lua.
--
-- An srun outside a job first asks for one, with the same list. The shards therefore keep a note of the request (see
-- tres.lua), from which job_submit.lua works out the job's own count. sbatch and salloc need nothing from here.

local cluster = require "rverify.table"
local hostlist = require "rverify.hostlist"
local tres = require "rverify.tres"

local OPTIONS = { "gres", "tres-per-task" }

-- Return the groups of nodes that the step could run on: those that it names, or else its job's, if they are known.
local function groups_of_step(options)
    local nodes = require "rverify.nodes"
    local job_id = os.getenv("SLURM_JOB_ID")
    local is_in_that_job = job_id and options.jobid == job_id and not os.getenv("SLURM_HET_SIZE")
    local listed = options.nodelist or (is_in_that_job and os.getenv("SLURM_JOB_NODELIST"))
    local hosts = listed and hostlist.expand(listed)
    local pool = hosts and nodes.pool_of("the job", hosts)
    return pool and not pool.has_unknown and nodes.groups_in({ pool }) or cluster.groups
end

-- Return a list with shards in place of its vram, or nil if it has none. job_submit.lua explains a malformed request.
local function with_shards(list, options)
    local entries = tres.parse(list)
    local has_changed = false
    for index, request in ipairs(entries) do
        if tres.is_vram(request) then
            local vram = require "rverify.vram" -- it indexes every node, which other steps need not wait for
            if vram.why_malformed(request) then return nil end
            entries[index] = tres.shards_entry(request, vram.shards_for_step(request, groups_of_step(options)), true)
            has_changed = true
        end
    end
    return has_changed and tres.join(entries) or nil
end

local plugin = {}

function plugin.slurm_cli_pre_submit(options)
    if options.type ~= "srun" then return nil end
    -- Wait for the site's script, which may add vram as a default.
    return function()
        local lists = {}
        for _, name in ipairs(OPTIONS) do lists[name] = with_shards(options[name], options) end
        for name, list in pairs(lists) do options[name] = list end
        return nil
    end
end

return plugin
