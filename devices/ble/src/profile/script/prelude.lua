-- Fills a script's environment. What is not put there does not exist for the script.
--
-- A limit or a cancellation reaches a script only between Lua's instructions. So it gets nothing that can catch an
-- error (pcall, coroutines, metatables), and no library function that can loop for long by itself (patterns, sort, move).
local env, library, script = ...
local yield, rep = coroutine.yield, string.rep

-- Strings reach this table as their methods, so it is changed in place.
string.dump, string.find, string.gmatch, string.gsub, string.match = nil, nil, nil, nil, nil
function string.rep(text, count, between)
  return text .. (between or "") == "" and "" or rep(text, count, between)
end

local function insert(list, ...)
  local at, value = ...
  if select("#", ...) == 1 then
    at, value = #list + 1, at
  end
  for index = #list, at, -1 do
    list[index + 1] = list[index]
  end
  list[at] = value
end

env.string, env.math = string, math
env.table = { concat = table.concat, unpack = table.unpack, insert = insert }
env.assert, env.error, env.ipairs, env.pairs, env.select = assert, error, ipairs, pairs, select
env.tonumber, env.tostring, env.type = tonumber, tostring, type

for _, request in ipairs { "write", "read", "receive", "try_receive", "discard", "sleep", "progress", "keep", "refused" } do
  env[request] = function(...)
    return yield(request, ...)
  end
end

local discard, write, receive = env.discard, env.write, env.receive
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
