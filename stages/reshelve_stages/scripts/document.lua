-- The operations that document_api.py lists, and the function that runs a script for one document.
local setup, sandbox, error_key = ...
local by_name, by_lower_case = {}, setup.byLowerCase
for _, field in ipairs(setup.fields) do by_name[field.name] = field end
local document, texts, changes, requested_text_key
local EMPTY = {}

local function raise_field_error(name, message_key)
  error(string.format('"%s" %s', name, setup.complaints[message_key]), 0)
end

local function find_field(name)
  return by_name[name] or by_lower_case[string.lower(name)]
end

local function get_values(field)
  local value = field and document[field.key]
  if not value then return EMPTY end
  if field.holds ~= "text" then return field.holds == "many" and value or { value } end
  if texts[field.key] then return { texts[field.key] } end
  -- Abort; Python reruns the script with the text.
  requested_text_key = requested_text_key or field.key
  error()
end

local function count_values(field)
  local value = field and document[field.key]
  return not value and 0 or field.holds == "many" and #value or 1
end

local function to_text(name, value)
  local value_type = type(value)
  if value_type == "string" then
    return utf8.len(value) and value or raise_field_error(name, "broken")
  end
  if value_type == "number" then return tostring(math.tointeger(value) or value) end
  return value_type == "boolean" and tostring(value) or raise_field_error(name, "unfit")
end

local function set_field(name, input, should_append)
  local field = find_field(name) or raise_field_error(name, "unknown")
  if field.holds == "text" then raise_field_error(name, "readOnly") end
  local values = should_append and { table.unpack(get_values(field)) } or {}
  if type(input) == "table" then
    -- ipairs would stop at a nil, and lose the values after it.
    local indexes = {}
    for index in next, input do
      if math.type(index) == "integer" then indexes[#indexes + 1] = index end
    end
    if #indexes == 0 and next(input) ~= nil then raise_field_error(name, "unfit") end
    table.sort(indexes)
    for _, index in ipairs(indexes) do values[#values + 1] = to_text(name, input[index]) end
  elseif input ~= nil then
    values[#values + 1] = to_text(name, input)
  end
  if field.holds == "one" and #values > 1 then raise_field_error(name, "single") end
  changes[field.key] = values
  document[field.key] = field.holds == "many" and values or values[1]
end

local function set_fixed_column(column, value)
  if value == nil and (column == "name" or column == "path") then
    raise_field_error(column, "needed")
  end
  document[column] = value ~= nil and to_text(column, value) or nil
  changes[column] = { document[column] }
end

local operations = {
  get = function(column) return document[column] end,
  set = set_fixed_column,
  getDate = function(column)
    local time = document[column]
    return type(time) == "number" and time // 1000 or time
  end,
  setDate = function(column, value)
    if type(value) ~= "number" then return set_fixed_column(column, value) end
    set_fixed_column(column, os.date("!%Y-%m-%dT%H:%M:%SZ", math.floor(value)))
    document[column] = math.floor(value) * 1000
  end,
  content = function() return get_values(find_field(setup.content))[1] end,
  names = function()
    local names = {}
    for _, field in ipairs(setup.fields) do
      if count_values(field) > 0 then names[#names + 1] = field.name end
    end
    return table.unpack(names)
  end,
  first = function(_, name) return get_values(find_field(name))[1] end,
  all = function(_, name) return table.unpack(get_values(find_field(name))) end,
  has = function(_, name) return count_values(find_field(name)) > 0 end,
  count = function(_, name) return count_values(find_field(name)) end,
  replace = function(_, name, value) set_field(name, value) end,
  replaceAll = function(_, name, values) set_field(name, values) end,
  append = function(_, name, values) set_field(name, values, true) end,
  remove = function(_, name, value_to_remove)
    local field, remaining = find_field(name), {}
    if count_values(field) == 0 then return end
    for _, value in ipairs(type(value_to_remove) == "string" and get_values(field) or EMPTY) do
      if value ~= value_to_remove then remaining[#remaining + 1] = value end
    end
    set_field(name, remaining)
  end,
}

local methods = {}
for name, definition in pairs(setup.methods) do
  local operation, column = operations[definition[1]], definition[2]
  methods[name] = function(self, ...)
    if type(self) ~= "table" then error("write a colon, as in document:" .. name, 0) end
    return operation(column, ...)
  end
end
local document_metatable = { __index = methods, __metatable = false }

return function(input, input_texts)
  document, texts, changes, requested_text_key = input, input_texts, {}, nil
  local ok, result, message = sandbox(setmetatable({}, document_metatable))
  if requested_text_key then return setup.wantsText, requested_text_key end
  if not ok then return error_key, result, message end
  local reply, size = {}, 0
  if result == false then reply[1], size = setup.skip, 2 end
  for key, values in next, changes do
    for index = 1, math.max(#values, 1) do
      reply[size + 1], reply[size + 2], size = key, values[index], size + 2
    end
  end
  return table.unpack(reply, 1, size)
end
