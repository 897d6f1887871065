-- What the profiles of SwitchBot's devices share. Every command is answered, and the answer starts with a status.
local switchbot = {}

local COMMANDS = "cba20002-224d-11e6-9fb8-0002a5d5c51b"
local ANSWERS = "cba20003-224d-11e6-9fb8-0002a5d5c51b"
local OK = 0x01
local REFUSALS = {
  [0x03] = "it is busy",
  [0x05] = "its firmware does not know this command",
  [0x06] = "its battery is too low",
  [0x07] = "it has a password, which must be removed in the SwitchBot app",
}

local function ask(command)
  return exchange(COMMANDS, "\x57\x0f" .. command, ANSWERS)
end

local function fail(answer, has_acted)
  local reason = REFUSALS[answer:byte(1)]
  if reason and not has_acted then
    refused(reason)
  end
  error(reason or "it answered " .. hex(answer), 0)
end

-- Returns the answer to a command. `has_acted` says that an earlier command of this call has had an effect.
function switchbot.send(command, has_acted)
  local answer = ask(command)
  if answer:byte(1) ~= OK then
    fail(answer, has_acted)
  end
  return answer
end

-- Sends both forms of one command to a motor, because its firmware may know only one.
function switchbot.send_both(older, newer)
  local first = ask(older)
  local second = ask(newer)
  if first:byte(1) ~= OK and second:byte(1) ~= OK then
    fail(second, not REFUSALS[first:byte(1)])
  end
end

-- Returns the commands of a light, whose commands start with `set`, and whose state is asked for with `query`.
function switchbot.light(set, query)
  local light = {}

  -- Returns whether the light is on, and how bright. Some firmware does not answer with its state. Both are then nil,
  -- and the readings stay in doubt until the next advertisement.
  local function change(command, has_acted)
    local answer = switchbot.send(set .. command, has_acted)
    local power, level = answer:byte(2, 3)
    if not level then
      return nil, nil
    end
    keep("power_on", power & 0x80 ~= 0)
    keep("brightness", level & 0x7f)
    return power & 0x80 ~= 0, level & 0x7f
  end

  local function check(answered, wanted)
    assert(answered == nil or answered == wanted, "its state does not show the change")
  end

  -- Sends a command that sets this level, and switches on if that has not.
  local function show(command, level, color)
    local is_on, answered_level = change(string.char(command, level) .. color)
    if not is_on then
      is_on, answered_level = change("\x01", true)
    end
    check(is_on, true)
    check(answered_level, level)
  end

  function light.switch(is_on)
    check(change(is_on and "\x01" or "\x02"), is_on)
  end

  function light.brightness(level)
    if level == 0 then
      light.switch(false)
    else
      show(0x14, level, "")
    end
  end

  -- A colour can be set only together with a brightness, so this asks for the present one.
  local function show_color(command, color)
    show(command, switchbot.send(query):byte(3) & 0x7f, color)
  end

  function light.color(red, green, blue)
    if red + green + blue == 0 then
      refused("black is no colour of light; use `off`")
    end
    show_color(0x12, string.char(red, green, blue))
  end

  function light.white(kelvin)
    show_color(0x13, string.pack(">I2", kelvin))
  end

  return light
end

return switchbot
