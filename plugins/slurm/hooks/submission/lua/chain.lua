-- Run the site's script and rverify's as one, since Slurm loads only one of each kind.
--
-- rverify's module has a function for each of Slurm's calls that it takes part in. It runs before the site's, and may
-- return another function, which runs once the site has accepted the job. That one returns an error code to refuse it.

-- Call a function of rverify's. If it fails, log that and return nil, so that the job goes on.
local function attempt(step, ...)
    local succeeded, result = pcall(step, ...)
    if succeeded then return result end
    slurm.log_error("rverify: the submission plugin failed, and leaves the job as it is: %s", tostring(result))
    return nil
end

local function accept() return slurm.SUCCESS end

-- Many sites' slurm_job_modify calls their slurm_job_submit. That inner call must reach only the site's function.
local is_in_site_function = false

local function chained(site_function, own_function)
    return function(...)
        if is_in_site_function then return site_function(...) end
        local finish = own_function and attempt(own_function, ...)

        is_in_site_function = true
        local succeeded, verdict = pcall(site_function, ...)
        is_in_site_function = false
        -- To Slurm, only a number other than SUCCESS is a refusal. An error in the script is not.
        local code = succeeded and tonumber(verdict) or slurm.SUCCESS
        if code ~= slurm.SUCCESS then return verdict end

        local refusal = finish and attempt(finish)
        if refusal then return refusal end
        if not succeeded then error(verdict, 0) end
        return verdict
    end
end

-- Replace the global functions with these names, which the site's script may have defined.
return function(module_name, function_names)
    local own = attempt(require, module_name) or {}
    for _, name in ipairs(function_names) do
        rawset(_G, name, chained(rawget(_G, name) or accept, own[name]))
    end
end
