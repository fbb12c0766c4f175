"""
The Redis keys, and the Lua scripts that make each operation one atomic round trip.

Format 1 kept a record in a hash. Format 2 keeps it in a string under the same key. Old workers
cannot be locked out of keys that do not exist yet, so this is what keeps them safe: an old worker
fails on any record that a new one has touched, and a new worker converts any hash that it meets.
"""

from .store import TIME_DIGITS, VERSION

RECORD = "sume:row:"
TOTALS = "sume:totals:"
INDEX = "sume:index:"
VERSION_KEY = "sume:version"
#: Only in a ledger that had format 1: "running", then "done".
UPGRADE_KEY = "sume:upgrade"
#: Exists for a day after a format 1 record was last converted.
OLD_WORKERS_KEY = "sume:old-workers"

_STORED = """
local function stored(key)
    local text = redis.pcall('GET', key)
    if type(text) == 'table' then return redis.call('HGET', key, 'document'), true end
    return text, false
end
"""

#: Returns the format that it found and the state of the upgrade.
SET_UP = f"""
local version = tonumber(redis.call('GET', '{VERSION_KEY}') or 0)
if version == 1 then
    redis.call('MSET', '{VERSION_KEY}', {VERSION}, '{UPGRADE_KEY}', 'running')
    redis.call('SET', '{OLD_WORKERS_KEY}', 1, 'EX', 86400)
elseif version == 0 then
    redis.call('SET', '{VERSION_KEY}', {VERSION})
end
return {{version, redis.call('GET', '{UPGRADE_KEY}')}}
"""

#: Returns the clock, each key's text, and which of the keys still have format 1.
READ = f"""{_STORED}
local texts, old = {{}}, {{}}
for i, key in ipairs(KEYS) do
    local text, is_old = stored(key)
    texts[i] = text
    if is_old then old[#old + 1] = i - 1 end
end
return {{redis.call('TIME'), texts, old}}
"""

PAGE = f"""
local rows = {{}}
for i, entry in ipairs(redis.call('ZRANGEBYLEX', KEYS[1], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])) do
    rows[i] = {{entry, redis.call('GET', '{RECORD}' .. string.sub(entry, {TIME_DIGITS + 1}))}}
end
return rows
"""

#: Returns "done", "conflict", or the totals of the limited accounts if one has no room.
COMMIT = f"""{_STORED}
local change = cjson.decode(ARGV[1])
if tonumber(redis.call('GET', '{VERSION_KEY}') or 0) > {VERSION} then
    return redis.error_reply('ERR a newer release has upgraded the ledger')
end
local clock = redis.call('TIME')
if change.expires_at and clock[1] + clock[2] / 1e6 > change.expires_at then return 'conflict' end
for key, text in pairs(change.expected) do
    if stored(key) ~= text then return 'conflict' end
end
local totals, is_full = {{}}, false
for i, limit in ipairs(change.limits) do
    totals[i] = redis.call('HMGET', limit[1], 'reserved_micros', 'settled_micros')
    is_full = is_full or (totals[i][1] or 0) + (totals[i][2] or 0) > limit[2]
end
if is_full then return totals end
for _, command in ipairs(change.commands) do redis.call(unpack(command)) end
return 'done'
"""

REHEARSE = """
redis.call('SET', KEYS[1], ARGV[1])
local text = redis.call('GET', KEYS[1])
redis.call('DEL', KEYS[1])
return text
"""
