-- Run the initrc that the instance had before ours, as if the shell had started with it.

return function(path)
    local file = io.open(path)
    if not file then return end
    file:close()
    -- flux.shell fixes the search path for lua.d when it is loaded, from the folder of the initrc.
    shell.rcpath = path:match("^(.*)/") or "."
    package.loaded["flux.shell"] = nil
    pcall(require, "flux.shell")
    source((path:gsub("[][*?\\]", "\\%0")))
end
