-- An instance that is started with a scrubbed environment loads the plugins as its parent did.

local starts_an_instance = require("rverify.values").starts_an_instance

-- A job that still has one of our folders on a search path was given the paths that its user meant it to have.
local function has_our_folder(loading)
    for name in pairs(loading.search_paths) do
        if (shell.getenv(name) or ""):find(loading.folder_mark, 1, true) then return true end
    end
    return false
end

return function(loading, jobspec)
    if not next(loading.search_paths) or not starts_an_instance(jobspec) or has_our_folder(loading) then return end
    for name, ours in pairs(loading.search_paths) do
        local theirs = shell.getenv(name) or ""
        shell.setenv(name, theirs == "" and ours or theirs .. ":" .. ours)
    end
    for name, value in pairs(loading.variables) do shell.setenv(name, shell.getenv(name) or value) end
end
