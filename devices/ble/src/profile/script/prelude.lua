-- Fills a script's environment. What is not put there does not exist for the script.
--
-- A limit or a cancellation reaches a script only between Lua's instructions. So it gets nothing that can catch an
-- error (pcall, coroutines, metatables), and no library function that can loop for long by itself (patterns, sort, move).
local env, library, script, compile_module = ...
local yield = coroutine.yield
local rep = string.rep

-- Strings reach this table as their methods, so it is changed in place.
for _, name in ipairs { "dump", "find", "gmatch", "gsub", "match" } do
  string[name] = nil
end

function string.rep(text, count, between)
  -- Repeating nothing needs no memory, so no limit would stop the built-in function.
  if text .. (between or "") == "" then
    return ""
  end
  return rep(text, count, between)
end

-- This is table.insert written in Lua, so that a limit can stop it.
local function insert(list, ...)
  local at, value = ...
  if select("#", ...) == 1 then
    value = at
    at = #list + 1
  end
  for index = #list, at, -1 do
    list[index + 1] = list[index]
  end
  list[at] = value
end

env.string = string
env.math = math
env.table = { concat = table.concat, unpack = table.unpack, insert = insert }
for _, name in ipairs { "assert", "error", "ipairs", "pairs", "select", "tonumber", "tostring", "type" } do
  env[name] = _G[name]
end

for _, request in ipairs { "write", "read", "receive", "try_receive", "discard", "sleep", "progress", "keep", "refused" } do
  env[request] = function(...)
    return yield(request, ...)
  end
end

function env.has(characteristic)
  return yield("has", characteristic) ~= nil
end

function env.require(name)
  return compile_module(name, env)()
end

local discard = env.discard
local write = env.write
local receive = env.receive
function env.exchange(to, bytes, from, seconds)
  discard()
  write(to, bytes)
  return receive(from, seconds)
end

return function()
  if library then
    library()
  end
  return (script())
end
