-- Returns a function that runs the script with new globals and then calls its handler.
-- It returns true and the handler's result; or false, a line and a message (nil on a timeout).
local setup, source = ...
local chunk = assert(load(source, "=script", "t"))
local now = setup.now // 1000
local deadline, expired, line

local function record_line()
  for level = 2, 200 do
    local frame = debug.getinfo(level, "Sl")
    if not frame then return end
    if frame.source == "=script" then
      line = frame.currentline
      return
    end
  end
end

debug.sethook(function()
  if expired then return end
  deadline = deadline or os.clock() + setup.seconds
  if os.clock() > deadline then
    expired = true
    record_line()
    error("out of time")
  end
end, "", 10000)

local function check_deadline(...)
  if expired then error("out of time") end
  return ...
end

-- Lua's native key order differs between processes, so iteration is sorted.
local function compare_keys(a, b)
  local key_type = type(a)
  if key_type ~= type(b) then return key_type < type(b) end
  if key_type == "number" or key_type == "string" then return a < b end
  return tostring(a) < tostring(b)
end

local function get_next_sorted(items, previous_key)
  local min_key
  for key in next, items do
    if (previous_key == nil or compare_keys(previous_key, key))
      and (min_key == nil or compare_keys(key, min_key))
    then
      min_key = key
    end
  end
  if min_key == nil then return nil end
  return min_key, rawget(items, min_key)
end

local function iterate_sorted(items)
  local metatable = debug.getmetatable(items)
  if type(items) ~= "table" or metatable and metatable.__pairs then return pairs(items) end
  local keys, index = {}, 0
  for key in next, items do keys[#keys + 1] = key end
  table.sort(keys, compare_keys)
  return function()
    repeat index = index + 1 until keys[index] == nil or rawget(items, keys[index]) ~= nil
    return keys[index], rawget(items, keys[index])
  end
end

local base_globals = {
  jobId = setup.job,
  jobRunId = setup.run,
  next = get_next_sorted,
  pairs = iterate_sorted,
  pcall = function(...) return check_deadline(pcall(...)) end,
  xpcall = function(callback, on_error, ...)
    local function handle_error(message) return expired or on_error(message) end
    return check_deadline(xpcall(callback, handle_error, ...))
  end,
  setmetatable = function(item, metatable)
    -- A finalizer would run during some later document.
    if type(metatable) == "table" and rawget(metatable, "__gc") ~= nil then
      error("__gc is not available")
    end
    return setmetatable(item, metatable)
  end,
}
for name in ([[
  _VERSION assert error getmetatable ipairs rawequal rawget rawlen rawset select tonumber tostring type
]]):gmatch("%S+") do
  base_globals[name] = _G[name]
end

string.dump, math.random, math.randomseed = nil, nil, nil
local libraries = {
  math = math,
  string = string,
  table = table,
  utf8 = utf8,
  os = {
    date = function(format, time) return os.date(format, time or now) end,
    difftime = os.difftime,
    time = function(date) return date and os.time(date) or now end,
  },
}
local string_metatable = getmetatable("")
string_metatable.__metatable = false

-- A document gets its own copy of each library that it uses, and may add to it.
local globals_metatable = {
  __metatable = false,
  __index = function(globals, name)
    local library = libraries[name]
    if not library then return base_globals[name] end
    local copy = {}
    for key, value in next, library do copy[key] = value end
    if name == "string" then string_metatable.__index = copy end
    globals[name] = copy
    return copy
  end,
}

local function run_handler(document)
  local globals = setmetatable({}, globals_metatable)
  globals._G = globals
  chunk(globals)
  if type(globals.handler) ~= "function" then error("handler is not a function") end
  return globals.handler(document)
end

local function on_error(message)
  if not expired then record_line() end
  return message
end

return function(document)
  deadline, expired, line = nil, false, nil
  local ok, result = xpcall(run_handler, on_error, document)
  local timed_out = expired
  expired, string_metatable.__index = true, string
  if timed_out then return false, line end
  if ok then return true, result end
  local message = type(result) == "string" and result or "it threw a " .. type(result)
  return false, line, utf8.len(message) and message or message:gsub("[\128-\255]", "?")
end
