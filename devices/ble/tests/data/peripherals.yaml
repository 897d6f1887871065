# Virtual peripherals for the shipped profiles. `tests/bridge/conversations.rs` operates each with our profile, and
# `tests/interop/test_ble_controls.py` with the Python library. Both must write a case's `writes`, and end with its `readings`.
#
# A packet is the name of a characteristic, and then hex. As a pattern it fits all that start so, and `..` fits any byte.
#   values           what a read gives
#   answers          the notifications that follow a write, by the longest pattern that fits; `..` repeats the write's `..`
#   notifies         the notifications that come by themselves
#   queries          writes that change nothing, which both send when they like; `library_queries` only the library sends
#   before, after    a case's own `values` and `answers`: from its start, and from the last of its `writes`
# A write that repeats the one before it counts once only if the peripheral has `repeats: true`.

- profile: SwitchBot Bot
  library: PySwitchbot
  service_data: { fd3d: "48 c0 61" }
  characteristics: &switchbot
    commands: cba20002-224d-11e6-9fb8-0002a5d5c51b
    answers: cba20003-224d-11e6-9fb8-0002a5d5c51b
  answers: { commands 57: [answers 01], commands 57 02: [answers 01 61 40 64 00 00 00 00 00 10 00 00 00] }
  library_queries: [commands 57 02]
  cases:
    - { call: press, writes: [commands 57 01 00] }
    - { call: switch, args: { state: "on" }, writes: [commands 57 01 01] }
    - { call: switch, args: { state: "off" }, writes: [commands 57 01 02] }

- profile: SwitchBot Plug Mini
  library: PySwitchbot
  service_data: { fd3d: "67 00 64" }
  manufacturer_data: { 2409: "c2 00 00 00 00 01 05 00 10 30 00 00" }
  characteristics: *switchbot
  answers: { commands 57 0f 50 01 01 ..: [answers 01 ..] }
  cases:
    - { call: "on", writes: [commands 57 0f 50 01 01 80], readings: { power_on: true } }
    - { call: "off", writes: [commands 57 0f 50 01 01 00], readings: { power_on: false } }

- profile: SwitchBot Blind Tilt
  library: PySwitchbot
  service_data: { fd3d: "78 00 50" }
  manufacturer_data: { 2409: "c2 00 00 00 00 01 05 01 32 10" }
  characteristics: *switchbot
  # It knows only the newer form of each command.
  answers:
    commands 57 0f: [answers 05]
    commands 57 0f 45 01 05: [answers 01]
    commands 57 0f 45 01 00 ff: [answers 01]
    commands 57 02: [answers 01 50 14 01 00 04 32 00]
  library_queries: [commands 57 02]
  cases:
    - { call: tilt, args: { tilt: 75 }, writes: [commands 57 0f 45 01 01 01 4b, commands 57 0f 45 01 05 ff 4b] }
    - { call: stop, writes: [commands 57 0f 45 01 00 01, commands 57 0f 45 01 00 ff] }

- profile: SwitchBot Roller Shade
  library: PySwitchbot
  service_data: { fd3d: "2c 00 50" }
  manufacturer_data: { 2409: "c2 00 00 00 00 01 05 00 b2 11" }
  characteristics: *switchbot
  answers: { commands 57 0f: [answers 01], commands 57 02: [answers 01 50 14 01 04 32 00] }
  library_queries: [commands 57 02]
  cases:
    - { call: move, args: { position: 30 }, writes: [commands 57 0f 47 01 01 00 01 1e, commands 57 0f 47 01 05 00 00 1e] }
    - { call: stop, writes: [commands 57 0f 47 01 00 00 01] }

- profile: SwitchBot Color Bulb
  library: PySwitchbot
  service_data: { fd3d: "75 00 64" }
  manufacturer_data: { 2409: "c2 00 00 00 00 01 05 b2 22 00 00" }
  characteristics: *switchbot
  answers:
    commands 57 0f: [answers 01 80 32 ff 00 00 00 00 ff ff 02]
    commands 57 0f 47 01 02: [answers 01 00 32 ff 00 00 00 00 ff ff 02]
    commands 57 0f 47 01 14 ..: [answers 01 80 .. ff 00 00 00 00 ff ff 02]
    commands 57 00 03: [answers 01 00 14]
  queries: [commands 57 0f 48 01]
  library_queries: [commands 57 00 03]
  cases:
    - { call: "on", writes: [commands 57 0f 47 01 01], readings: { power_on: true, brightness: 50 } }
    - { call: "off", writes: [commands 57 0f 47 01 02], readings: { power_on: false } }
    - { call: brightness, args: { level: 32 }, writes: [commands 57 0f 47 01 14 20], readings: { brightness: 32 } }
    - { call: brightness, args: { level: 0 }, writes: [commands 57 0f 47 01 02], readings: { power_on: false } }
    - { call: color, args: { red: 1, green: 2, blue: 255 }, writes: [commands 57 0f 47 01 12 32 01 02 ff] }
    - { call: white, args: { kelvin: 3000 }, writes: [commands 57 0f 47 01 13 32 0b b8] }

- profile: SwitchBot Light Strip
  library: PySwitchbot
  service_data: { fd3d: "72 00 64" }
  manufacturer_data: { 2409: "c2 00 00 00 00 01 05 b2 22 00 00 00 00 00 00 00" }
  characteristics: *switchbot
  answers:
    commands 57 0f: [answers 01 80 32 ff 00 00 00 00 ff ff 02]
    commands 57 0f 49 01 02: [answers 01 00 32 ff 00 00 00 00 ff ff 02]
    commands 57 0f 49 01 14 ..: [answers 01 80 .. ff 00 00 00 00 ff ff 02]
    commands 57 00 03: [answers 01 00 14]
  queries: [commands 57 0f 4a 01]
  library_queries: [commands 57 00 03]
  cases:
    - { call: "on", writes: [commands 57 0f 49 01 01], readings: { power_on: true, brightness: 50 } }
    - { call: "off", writes: [commands 57 0f 49 01 02], readings: { power_on: false } }
    - { call: brightness, args: { level: 100 }, writes: [commands 57 0f 49 01 14 64], readings: { brightness: 100 } }
    - { call: color, args: { red: 0, green: 128, blue: 255 }, writes: [commands 57 0f 49 01 12 32 00 80 ff] }

- profile: SwitchBot Humidifier
  library: PySwitchbot
  # It is on, at the second step of its button.
  service_data: { fd3d: "65 80 00 00 66" }
  manufacturer_data: { 741: "c2 00 00 00 00 01" }
  characteristics: *switchbot
  answers: { commands 57 0f: [answers 01] }
  cases:
    - { call: "on", writes: [commands 57 0f 43 81 01 01 42 ff ff ff ff], readings: { power_on: true, level: 66 } }
    - { call: "off", writes: [commands 57 0f 43 81 01 00 42 ff ff ff ff], readings: { power_on: false } }
    - { call: level, args: { level: 25 }, writes: [commands 57 0f 43 81 01 01 19 ff ff ff ff], readings: { level: 25 } }
    - { call: auto, writes: [commands 57 0f 43 81 01 01 80 ff ff ff ff], readings: { mode: auto, level: null } }

- profile: LED controller
  library: led-ble
  name: Triones:C10511000166
  characteristics: { commands: ffd9, answers: ffd4 }
  answers: { commands ef 01 77: [answers 66 04 23 41 20 00 ff 33 00 00 06 99] }
  queries: [commands ef 01 77]
  cases:
    - { call: read, readings: { power_on: true, brightness: 100 } }
    - call: "off"
      writes: [commands cc 24 33]
      after: &dark { answers: { commands ef 01 77: [answers cc 24 33 00, answers 66 04 24 41 20 00 ff 33 00 00 06 99] } }
      readings: { power_on: false }
    - call: "on"
      before: *dark
      writes: [commands cc 23 33]
      after: { answers: { commands ef 01 77: [answers 66 04 23 41 20 00 ff 33 00 00 06 99] } }
      readings: { power_on: true }
    - call: brightness
      args: { level: 40 }
      before: *dark
      writes: [commands 56 66 14 00 00 f0 aa, commands cc 23 33]
      after: { answers: { commands ef 01 77: [answers 66 04 23 41 20 00 66 14 00 00 06 99] } }
      readings: { power_on: true, brightness: 40 }
    - call: brightness
      args: { level: 20 }
      before: { answers: { commands ef 01 77: [answers 66 04 23 41 20 00 00 00 00 80 06 99] } }
      writes: [commands 56 00 00 00 33 0f aa]
      after: { answers: { commands ef 01 77: [answers 66 04 23 41 20 00 00 00 00 33 06 99] } }
      readings: { brightness: 20 }
    - call: color
      args: { red: 0, green: 255, blue: 255 }
      before: { answers: { commands ef 01 77: [answers 66 04 23 41 20 00 66 14 00 00 06 99] } }
      writes: [commands 56 00 66 66 00 f0 aa]
      after: { answers: { commands ef 01 77: [answers 66 04 23 41 20 00 00 66 66 00 06 99] } }
      readings: { brightness: 40 }

- profile: ELK-BLEDOM
  library: bledom
  name: "ELK-BLEDOM   "
  characteristics: { commands: fff3 }
  cases:
    - { call: "on", writes: [&elk_on commands 7e 00 04 f0 00 01 ff 00 ef] }
    - { call: "off", writes: [commands 7e 00 04 00 00 00 ff 00 ef] }
    - { call: brightness, args: { level: 60 }, writes: [commands 7e 00 01 3c 00 00 00 00 ef, *elk_on] }
    - { call: color, args: { red: 1, green: 2, blue: 3 }, writes: [commands 7e 00 05 03 01 02 03 00 ef, *elk_on] }

- profile: Philips Hue
  library: HueBLE
  name: Hue color lamp
  services: [fe0f]
  characteristics:
    power: 932c32bd-0002-47a2-835a-a8d455b859dd
    level: 932c32bd-0003-47a2-835a-a8d455b859dd
    white: 932c32bd-0004-47a2-835a-a8d455b859dd
    color: 932c32bd-0005-47a2-835a-a8d455b859dd
  values: [power 01, level fe, white fa 00, color ff ff ff ff]
  cases:
    - { call: read, readings: { power_on: true, brightness: 100, color_temperature: 4000 } }
    - { call: "off", writes: [power 00], after: { values: [power 00] }, readings: { power_on: false } }
    - { call: "on", before: { values: [power 00] }, writes: [power 01], after: { values: [power 01] }, readings: { power_on: true } }
    - call: brightness
      args: { level: 50 }
      before: { values: [power 00] }
      writes: [power 01, level 7f]
      after: { values: [power 01, level 7f] }
      readings: { power_on: true, brightness: 50 }
    - { call: white, args: { kelvin: 2500 }, writes: [white 90 01], after: { values: [white 90 01] }, readings: { color_temperature: 2500 } }
    - { call: color, args: { red: 255, green: 0, blue: 0 }, writes: [color db a3 78 54] }

- profile: eQ-3 radiator valve
  library: eq3btsmart
  name: CC-RT-BLE
  characteristics: { commands: 3fa4585a-ce4a-3bad-db4b-b8df8179ea09, answers: d0e8434d-cd29-0996-af41-6c90f4e0eb2a }
  answers:
    commands 03: [answers 02 01 98 1e 04 2b]
    commands 41 ..: [answers 02 01 08 1e 04 ..]
    commands 40 00: [answers 02 01 08 1e 04 22]
    commands 40 49: [answers 02 01 09 00 04 09]
    commands 40 6b: [answers 02 01 09 1e 04 2b]
    commands 45 01: [answers 02 01 0c 50 04 2b]
    commands 80 01: [answers 02 01 28 1e 04 2b]
  queries: [commands 03 .. .. .. .. .. ..]
  library_queries: [commands 00]
  cases:
    - call: read
      readings: { target_temperature: 21.5, valve: 30, mode: auto, boost: false, window: true, child_lock: false, battery_low: true }
    - { call: set, args: { target: 19.5 }, writes: [commands 41 27], readings: { target_temperature: 19.5 } }
    - { call: mode, args: { mode: auto }, writes: [commands 40 00], readings: { mode: auto, target_temperature: 17 } }
    - { call: mode, args: { mode: manual }, writes: [commands 40 6b], readings: { mode: manual } }
    - { call: mode, args: { mode: "off" }, writes: [commands 40 49], readings: { mode: "off", valve: 0 } }
    - { call: boost, args: { "on": true }, writes: [commands 45 01], readings: { boost: true } }
    - { call: child_lock, args: { "on": true }, writes: [commands 80 01], readings: { child_lock: true } }

- profile: Snooz
  library: pysnooz
  name: Snooz-0001
  key: a1b2c3d4e5f60718
  characteristics: { commands: 90759319-1668-44da-9ef3-492d593bd1e5, state: 80c37f00-cc16-11e4-8830-0800200c9a66 }
  values: [state 1e 00 000000000000000000000000000000000000]
  queries: [commands 06 a1 b2 c3 d4 e5 f6 07 18]
  cases:
    - { call: read, readings: { power_on: false, volume: 30 } }
    - call: "on"
      writes: [commands 02 01]
      after: { values: [state 1e 01 000000000000000000000000000000000000] }
      readings: { power_on: true }
    - { call: "off", writes: [commands 02 00], readings: { power_on: false } }
    - call: volume
      args: { level: 75 }
      writes: [commands 01 4b]
      after: { values: [state 4b 00 000000000000000000000000000000000000] }
      readings: { volume: 75 }

- profile: IKEA Idasen
  library: idasen
  name: Desk 4711
  services: [99fa0001-338a-1024-8a49-009c0215f78a]
  characteristics:
    commands: 99fa0002-338a-1024-8a49-009c0215f78a
    controller: 99fa0011-338a-1024-8a49-009c0215f78a
    position: 99fa0021-338a-1024-8a49-009c0215f78a
    target: 99fa0031-338a-1024-8a49-009c0215f78a
  values: [position e8 03 00 00]
  repeats: true
  cases:
    - { call: read, readings: { height: 72, speed: 0 } }
    - call: move
      args: { height: 100 }
      writes:
        - controller 7f 86 00
        - controller 7f 86 80 01 02 03 04 05 06 07 08 09 0a 0b 0c 0d 0e 0f 10 11
        - commands fe 00
        - commands ff 00
        - target d8 0e
      after: { values: [position d8 0e 00 00] }
      readings: { height: 100, speed: 0 }
    - { call: stop, writes: [commands ff 00, target 01 80] }

- profile: HLK-LD2410
  library: ld2410-ble
  name: HLK-LD2410B_0001
  characteristics: { commands: fff2, reports: fff1 }
  answers:
    commands fd fc fb fa 08 00 a8:
      - reports f7 f6 f5 fd fc fb fa 04 00 a8 01 00 00 04 03 02 01 f4 f3
      - reports f2 f1 0d 00 02 aa 03 51 00 3c 2c 01 19
      - reports 51 00 55 00 f8 f7 f6 f5
  queries: [commands fd fc fb fa 08 00 a8 00 48 69 4c 69 6e 6b 04 03 02 01]
  # The library also switches on the engineering mode, whose details we do not read.
  library_queries: [commands fd fc fb fa 04 00 ff, commands fd fc fb fa 02 00 62, commands fd fc fb fa 02 00 fe]
  cases:
    - call: read
      readings: { occupancy: true, motion: true, moving_distance: 81, moving_energy: 60, still_distance: 300, still_energy: 25 }

- profile: Airthings Wave
  library: airthings-ble
  services: [b42e1f6e-ade7-11e4-89d3-123b93f75cba]
  characteristics:
    model: "2a24"
    day: b42e01aa-ade7-11e4-89d3-123b93f75cba
    long: b42e0a4c-ade7-11e4-89d3-123b93f75cba
    temperature: "2a6e"
    humidity: "2a6f"
  values: [model 32393030, day 2d 00, long 3c 00, temperature 66 08, humidity c6 11]
  cases:
    - { call: read, readings: { radon: 45, radon_long_term: 60, temperature: 21.5, humidity: 45.5 } }

- profile: Airthings Wave Plus
  library: airthings-ble
  services: [b42e1c08-ade7-11e4-89d3-123b93f75cba]
  characteristics: { model: "2a24", data: b42e2a68-ade7-11e4-89d3-123b93f75cba, commands: b42e2d06-ade7-11e4-89d3-123b93f75cba }
  values: [model 32393330, data 01 5b 10 00 2d00 3c00 6608 50c3 2003 7d00 0000 0000]
  answers: &voltage
    commands 6d: [commands 6d 00 0102030405060708090a0b0c0d0e0f101112, commands 131415161718 f00a 191a]
  queries: [commands 6d]
  cases:
    - call: read
      readings:
        { radon: 45, radon_long_term: 60, temperature: 21.5, humidity: 45.5, pressure: 1000, carbon_dioxide: 800, volatile_organic_compounds: 125, voltage: 2.8 }
    - call: read
      before: { values: [data 01 5b 10 00 ffff ffff 6608 50c3 ffff ffff 0000 0000] }
      readings: { radon: null, radon_long_term: null, carbon_dioxide: null, volatile_organic_compounds: null }

- profile: Airthings Wave Radon
  library: airthings-ble
  services: [b42e4a8e-ade7-11e4-89d3-123b93f75cba]
  characteristics: { model: "2a24", data: b42e4dcc-ade7-11e4-89d3-123b93f75cba, commands: b42e50d8-ade7-11e4-89d3-123b93f75cba }
  values: [model 32393530, data 01 5b 10 00 2d00 3c00 6608 ffff ffff ffff 0000 0000]
  answers: *voltage
  queries: [commands 6d]
  cases:
    - { call: read, readings: { radon: 45, radon_long_term: 60, temperature: 21.5, humidity: 45.5, voltage: 2.8 } }

- profile: Airthings Wave Mini
  library: airthings-ble
  services: [b42e3882-ade7-11e4-89d3-123b93f75cba]
  characteristics: { model: "2a24", data: b42e3b98-ade7-11e4-89d3-123b93f75cba, commands: b42e3ef4-ade7-11e4-89d3-123b93f75cba }
  values: [model 32393230, data 0000 1973 50c3 c611 7d00 0000 00000000 00000000]
  answers:
    commands 6d: [commands 6d 00 0102030405060708090a0b0c0d0e0f101112, commands 131415161718 6810 191a 1b1c1d1e]
  queries: [commands 6d]
  cases:
    - { call: read, readings: { temperature: 21.5, humidity: 45.5, pressure: 1000, volatile_organic_compounds: 125, voltage: 4.2 } }

- profile: Airthings Wave Enhance or Corentium Home 2
  library: airthings-ble
  manufacturer_data: { 820: "81 be 54 bf 00 00" }
  characteristics:
    model: "2a24"
    firmware: "2a26"
    commands: b42eb73a-ade7-11e4-89d3-123b93f75cba
    answers: b42ebc9e-ade7-11e4-89d3-123b93f75cba
  values: [model 33323130, firmware 542d5355422d322e362e312d6d61737465722b30]
  answers:
    commands 03 01 .. .. 81 a1 00 6a: [answers 10 01 00 03 45 .. .. 81 a2 00 6a 31372f302f3331313030 02 04]
    commands 03 01 .. .. 81 a1 00 6d:
      - answers 10 01 00 03 45 .. .. 81 a2 00 6d 32393939392f302f3331303132 02 58 37 a8 63544d50 197319 6348554d 1911c6 63505253 1a0061a800
        63424154 190af0 63434f32 190320 63564f43 187d 634c5558 05 634e4f49 1827
  queries: [commands 03 01 .. .. 81 a1 00 6d 32393939392f302f3331303132]
  library_queries: [commands 03 01 .. .. 81 a1 00 6a]
  cases:
    - call: read
      readings:
        { temperature: 21.5, humidity: 45.5, pressure: 1000, voltage: 2.8, carbon_dioxide: 800, volatile_organic_compounds: 125, illuminance: 5, noise: 39 }
    - call: read
      before:
        values: [model 33323530]
        answers:
          commands 03 01 .. .. 81 a1 00 6d:
            - answers 10 01 00 03 45 .. .. 81 a2 00 6d 32393939392f302f3331303132 02 bf 63523234 182d 63523159 fa42700000 ff
      readings: { radon: 45, radon_long_term: 60 }

- profile: Medcom Inspector
  library: medcom-ble
  services: [39b31fec-b63a-4ef7-b163-a7317872007f]
  characteristics: { model: "2a24", counts: d68236af-266f-4486-b42d-80356ed5afb7 }
  values: [model 496e73706563746f722d424c45]
  notifies: [counts 20 30 34 32 0d 0a]
  cases:
    - { call: read, readings: { count_rate: 42 } }

- profile: Pinecil V2
  library: pynecil
  name: Pinecil-0001
  services: [9eae1000-9d0d-48c5-aa55-33e27f9bc533]
  characteristics: { live: 9eae1001-9d0d-48c5-aa55-33e27f9bc533 }
  values:
    - live 3e010000 40010000 c9000000 27010000 33000000 03000000 3e000000 d2040000 b0040000 c2010000 611e0000 00000000 01000000 7d000000
  cases:
    - { call: read, readings: { tip_temperature: 318, voltage: 20.1, handle_temperature: 29.5, power: 12.5 } }

- profile: Fjäråskupan hood
  library: fjaraskupan
  manufacturer_data: { 20296: "4f 44 46 4a 41 52 02 00 01 00 00 32 00" }
  characteristics: { commands: 23123e0a-1ad6-43a6-96ac-06f57995330d }
  values: [commands 31323334324c5f5f5f5f3035303030]
  cases:
    - call: fan
      args: { level: 8 }
      writes: [commands 313233342d4c7566742d382d]
      after: { values: [commands 31323334384c5f5f5f5f3035303030] }
    - call: fan_off
      writes: [commands 313233344c7566742d417573]
      after: { values: [commands 31323334304c5f5f5f5f3035303030] }
