-- The job shell plugin, which gives each task its GPUs and NICs. Start reading here.
--
-- No Python starts for a job. The broker has joined the files of this directory into one, with a table of the node's
-- devices and rules (broker/shell_plugin.py), and the scheduler has put the job's shares in R. The globals `shell`,
-- `task`, `plugin` and `source_if_exists` are Flux's: see flux-shell-initrc(5).
--
-- The shell calls plugins in the order in which they registered, and task.init is the last call that can change a
-- task's environment. So this plugin registers first, and later registers again behind all others:
--
--   shell.init, first   read what the job holds (holding.lua), assign it to tasks (assignment.lua), and set the job's
--                       variables (binding.lua), which the site's and the user's plugins then see
--   task.init, first    undo the mask that Flux's own plugin has set for the task
--   task.init, last     set the task's final variables, whatever other plugins have done
--
-- After an error here, the job keeps Flux's own mask if that selects the right GPUs, and otherwise fails.

local node = require "rverify.node"
local children = require "rverify.children"
local device_cgroup = require "rverify.device_cgroup"
local flux_mask = require "rverify.flux_mask"
local missing_gpus = require "rverify.missing_gpus"
local util = require "rverify.util"

-- Both are read now, before Flux writes its mask and before a plugin such as mpibind turns gpu-affinity off.
local inherited_env = #node.rules.vendors > 0 and shell.getenv()
local users_gpu_affinity = shell.options["gpu-affinity"]

local held -- what the job holds on this node, once that has been read
local binding -- nil unless rverify sets the job's masks
local uses_flux_mask = false -- the job has fallen back on Flux's mask

-- Return the gpu-affinity option as text. A site's initrc may choose one, but only the user can turn it off.
local function effective_gpu_affinity()
    local current = shell.options["gpu-affinity"]
    if current == "off" or users_gpu_affinity == "off" then return tostring(users_gpu_affinity) end
    return tostring(current)
end

-- Stop setting the job's masks, and say why through `log`. End the job if Flux's mask would select the wrong GPUs.
local function fall_back_on_flux(cause, log)
    binding = nil
    if held and not flux_mask.is_sufficient(node, held, device_cgroup.confines_job) then
        shell.die(("rverify: %s. Flux's own mask would not select this job's GPUs. See: rverify check"):format(cause))
    end
    uses_flux_mask = held ~= nil
    log(("rverify: %s. The job keeps the environment that Flux gives it"):format(cause))
end

local function call_or_fall_back(step)
    local ok, err = pcall(step)
    if not ok then fall_back_on_flux(tostring(err), shell.log_error) end
end

-- Assign the job's GPUs to its tasks, set the job's variables, and return the binding.
local function bind_job(info, rank, gpu_affinity)
    local job = {
        accessible = device_cgroup.accessible_ids(held),
        max_hca = util.get(info.jobspec, "attributes", "system", "rverify", "max_hca"),
        inherited_env = inherited_env,
        starts_an_instance = children.starts_an_instance(info.jobspec),
    }
    if job.starts_an_instance and children.lacks_the_plugins(node.loading) then
        job.wants_flux_mask = flux_mask.has_runtime_indexes(node, held, device_cgroup.confines_job)
    end
    local assign_gpus = require "rverify.assignment"
    local bind = require "rverify.binding"
    return bind(node, held, job, assign_gpus(node, held, rank, gpu_affinity))
end

-- Take the GPUs that are out of service out of `held`. `list` is what the drain service has left for this node.
local function withhold_gpus(list, info, rank)
    local withhold = require "rverify.withheld_gpus"
    local ids = withhold(list, held, info, rank)
    if #ids > 0 then shell.setenv(node.withheld_gpus_variable, table.concat(ids, ",")) end
end

-- End a job whose device cgroup denies it a shared GPU. It would start, and find no GPU.
local function require_access(info, rank)
    local cause = device_cgroup.why_denied(held, info, rank)
    if not cause then return end
    shell.die(("rverify: the job's device cgroup on %s denies it its shared GPU: %s. "
        .. "Submit it again, with --gpu-exclusive for whole GPUs"):format(rank.name, cause))
end

local function set_up_job()
    local info = shell.info
    local ok, err = pcall(children.pass_on_the_plugins, node.loading, info.jobspec)
    if not ok then shell.log_error("rverify: a child instance may start without the plugins: " .. tostring(err)) end

    -- Never read this before shell.init: the shell keeps the first rankinfo that is read, which would lack the taskmap.
    local rank = shell.rankinfo
    missing_gpus.log_recorded(info, rank)

    -- The variable may be that of the job which submitted this one. The file exists only under another scheduler.
    if shell.getenv(node.withheld_gpus_variable) then shell.unsetenv(node.withheld_gpus_variable) end
    local read_gpus_out = #node.gpus > 0 and loadfile((require "rverify.gpus_out_file"))
    local gpu_affinity = effective_gpu_affinity()
    if gpu_affinity == "off" and not read_gpus_out and not device_cgroup.confines_job then return end

    local read_holding = require "rverify.holding"
    held = read_holding(node, info, rank)
    require_access(info, rank)
    if read_gpus_out then withhold_gpus(read_gpus_out(), info, rank) end
    if gpu_affinity == "off" then
        -- The job gets no mask. But a child instance in it must still know how the runtime counts.
        if device_cgroup.confines_job and #node.gpus > 0 then
            shell.setenv(node.accessible_variable, table.concat(device_cgroup.accessible_ids(held), ","))
        end
        return
    end
    for _, gpu in ipairs(held.gpus) do -- it may have become unhealthy since the job was placed
        if gpu.finding then shell.log_error("rverify: " .. gpu.finding) end
    end

    if held.unknown_id then
        fall_back_on_flux(("GPU %d is allocated but not in this node's topology"):format(held.unknown_id), shell.debug)
    elseif #node.rules.vendors > 0 then
        binding = bind_job(info, rank, gpu_affinity)
    end
end

-- Register a handler behind those of every plugin so far. register.lua says why that takes a file.
local function register_last(topic, handler)
    local handlers = { { topic = topic, fn = handler } }
    package.loaded["rverify.next_plugin"] = { name = "rverify-last-" .. topic, handlers = handlers }
    source_if_exists(require "rverify.register_file")
end

local function on_first_task_init()
    if binding then call_or_fall_back(binding.reset_task) end
end

local function on_last_task_init()
    if binding then call_or_fall_back(binding.finalize_task) end
    if uses_flux_mask then flux_mask.keep_within(held) end
end

local function on_shell_init()
    call_or_fall_back(set_up_job)
    if binding or uses_flux_mask then
        -- Other plugins can register in shell.init and shell.post-init too, so the last place is taken in two steps.
        register_last("shell.post-init", function() register_last("task.init", on_last_task_init) end)
    end
end

-- The CPUs of a simulated node do not exist here.
if node.simulated and shell.options["cpu-affinity"] == nil then shell.options["cpu-affinity"] = "off" end

plugin.register {
    name = "rverify",
    handlers = {
        { topic = "shell.init", fn = on_shell_init },
        { topic = "task.init", fn = on_first_task_init },
    },
}
