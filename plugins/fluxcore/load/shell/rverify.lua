-- Load the shell plugin that this node's broker left beside its socket. Without one, the job runs as Flux runs it.

if _G.rverify_loaded then return end
_G.rverify_loaded = true

local socket = (os.getenv("FLUX_URI") or ""):match("^local://(.*)$")
local path = socket and socket .. ".rverify-plugin.lua"
local file = path and io.open(path)
if not file then return end
file:close()

local loaded, fault = pcall(dofile, path)
if not loaded then shell.log_error("rverify: the shell plugin did not load: " .. tostring(fault)) end
