-- Find the nodes that a job could get, and look up their GPUs in the table that `rverify slurm install` wrote.
--
-- The table has `groups` of identical nodes (see ../table.py). The partitions are Slurm's live ones. A pool is a set of
-- nodes within which a job could run:
--   place        the words for it in a message, such as "partition gpu"
--   counts       by group, how many of the pool's nodes it has
--   has_unknown  whether it has a node that the table lacks, which could have any GPUs
--   required     the groups of the nodes that the job must have, by host

local hostlist = require "rverify.hostlist"
local cluster = require "rverify.table"

local nodes = {}

nodes.group_by_host = {}
for _, group in ipairs(cluster.groups) do
    for host in pairs(hostlist.expand(group.hosts)) do nodes.group_by_host[host] = group end
end

-- Return the pool of a set of hosts.
function nodes.pool_of(place, hosts)
    local pool = { place = place, hosts = hosts, counts = {}, required = {}, has_unknown = next(hosts) == nil }
    for host in pairs(hosts) do
        local group = nodes.group_by_host[host]
        if group then
            pool.counts[group] = (pool.counts[group] or 0) + 1
        else
            pool.has_unknown = true
        end
    end
    return pool
end

-- The pool for a job that could get any node, including one that has joined since the table was made.
nodes.anywhere = nodes.pool_of("the cluster", nodes.group_by_host)
nodes.anywhere.has_unknown = true

local cached_by_partition = {}

local function partition_pool(name, partition)
    local listed = partition.nodes or ""
    local cached = cached_by_partition[name]
    if not cached or cached.listed ~= listed then
        local hosts = hostlist.expand(listed)
        local pool = hosts and next(hosts) and nodes.pool_of("partition " .. name, hosts)
        cached = { listed = listed, pool = pool or nodes.anywhere }
        cached_by_partition[name] = cached
    end
    return cached.pool
end

-- Return the names of the partitions that a job could end up in.
local function partition_names(job, partitions)
    local names = {}
    local is_listed = {}
    local function add(name)
        if not is_listed[name] then table.insert(names, name) end
        is_listed[name] = true
    end

    for name in (job.partition or ""):gmatch("[^,]+") do add(name) end
    if #names == 0 then
        -- A reservation brings its own partition, and a plugin that runs after this one may choose any.
        local takes_default = not job.reservation and cluster.is_last_plugin
        for name, partition in pairs(partitions) do
            if partition.flag_default == 1 or not takes_default then add(name) end
        end
        table.sort(names)
    end

    -- A partition that takes no jobs passes them on to its Alternate. `ipairs` also visits the names added here.
    for _, name in ipairs(names) do
        local partition = partitions[name]
        local is_closed = partition and partition.alternate and partition.state_up % 2 == 0 -- bit 0 is PARTITION_SUBMIT
        if is_closed then add(partition.alternate) end
    end
    return names
end

local function size_of(set)
    local size = 0
    for _ in pairs(set) do size = size + 1 end
    return size
end

-- Return a copy of a pool without the job's excluded hosts, and with its required ones.
local function narrowed(pool, excluded, required)
    local copy = { place = pool.place, counts = {}, required = {}, has_unknown = pool.has_unknown }
    for group, count in pairs(pool.counts) do copy.counts[group] = count end
    for host in pairs(excluded) do
        local group = nodes.group_by_host[host]
        if group and pool.hosts[host] then
            copy.counts[group] = copy.counts[group] > 1 and copy.counts[group] - 1 or nil
            copy.place = pool.place .. " without the excluded nodes"
        end
    end
    for host in pairs(required) do copy.required[host] = nodes.group_by_host[host] end
    return copy
end

-- Return the pools of a job, of which it needs one. `partitions` are those that Slurm passes to job_submit.lua.
function nodes.pools_of(job, partitions)
    local required = hostlist.expand(job.required_nodes or "") or {}
    if size_of(required) >= job.max_nodes then
        -- The job can get no other nodes. If it names more than it can take, Slurm chooses among them.
        local pool = nodes.pool_of("the node list " .. job.required_nodes, required)
        return { size_of(required) > job.max_nodes and pool or narrowed(pool, {}, required) }
    end

    local excluded = hostlist.expand(job.excluded_nodes or "") or {}
    local pools = {}
    for _, name in ipairs(partition_names(job, partitions)) do
        if not partitions[name] then return { nodes.anywhere } end -- Slurm will say what is wrong with it
        table.insert(pools, narrowed(partition_pool(name, partitions[name]), excluded, required))
    end
    return #pools > 0 and pools or { nodes.anywhere }
end

-- Tell whether a group meets a --constraint such as "a100&ib" or "a100|h100". Any other form rules out no group.
local function has_features(group, constraint)
    if constraint:find("[%[%(%*]") then return true end
    for alternative in constraint:gmatch("[^|]+") do
        local has_all = true
        for feature in alternative:gmatch("[^&,]+") do has_all = has_all and group.features[feature] end
        if has_all then return true end
    end
    return false
end

-- Return the part of a job's pools that its reservation and --constraint leave, or nil if it has neither.
--
-- This is only a guide: features can change while Slurm runs, and some reservations let a job out.
function nodes.likely_pools(job, pools)
    local reserved = job.reserved_nodes and hostlist.expand(job.reserved_nodes)
    if not (reserved or job.constraint) then return nil end
    local likely = {}
    for index, pool in ipairs(reserved and { nodes.pool_of("the reservation", reserved) } or pools) do
        likely[index] = { place = pool.place, counts = {}, required = pool.required }
        for group, count in pairs(pool.counts) do
            if not job.constraint or has_features(group, job.constraint) then likely[index].counts[group] = count end
        end
    end
    return likely
end

function nodes.has_unknown(pools)
    for _, pool in ipairs(pools) do
        if pool.has_unknown then return true end
    end
    return false
end

-- Return the groups that have a node in any of the pools, in the order of the table.
function nodes.groups_in(pools)
    local groups = {}
    for _, group in ipairs(cluster.groups) do
        for _, pool in ipairs(pools) do
            if pool.counts[group] then
                table.insert(groups, group)
                break
            end
        end
    end
    return groups
end

return nodes
