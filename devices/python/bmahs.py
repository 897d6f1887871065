"""A BMAHS 1.2 device in one file, for CPython 3.10 or later and for MicroPython.

Make a `Device`, decorate a function for each of its operations, and call `run`. `examples/lamp.py` is a whole device.
This file is under the MIT licence, and is meant to be copied.
"""

import asyncio
import json
import os
import socket
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    # MicroPython has neither module, and never evaluates an annotation.
    from collections.abc import Awaitable, Callable
    from typing import Any

    Fields = dict[str, Any]
    Function = Callable[..., Any]

PROTOCOL = "bmahs/1.2"
GROUP = "239.255.42.42"
DISCOVERY_PORT = 5354
# A device takes the first free port of these, so that several can run on one computer.
CONTROL_PORTS = range(9527, 9591)
HEARTBEAT_MS = 5000
MAX_DATAGRAM_BYTES = 1400
DEFAULT_LEASE = 60
ENDLESS_LEASE = 9999

# These limits keep a device within the memory and the sockets of a small board.
MAX_CONNECTIONS = 6
MAX_REQUEST_BYTES = 4096
MAX_UNSENT_BYTES = 16384
MAX_SLOW_CALLS = 8
MAX_AGENT_BYTES = 256
MAX_ASKERS = 32

# Each error has a JSON-RPC code, and says whether the same request may succeed later.
ERRORS = {
    "parse-error": (-32700, False),
    "invalid-request": (-32600, False),
    "unknown-action": (-32601, False),
    "bad-arg": (-32602, False),
    "internal-error": (-32603, False),
    "occupied": (-32001, True),
    "offline": (-32002, True),
    "busy": (-32003, True),
    "unauthorized": (-32004, False),
    "denied": (-32005, False),
    "bad-state": (-32006, False),
}
RESERVED_NAMES = ("agent", "token", "action", "ok", "code")

_IS_MICROPYTHON = sys.implementation.name == "micropython"
_IS_BOARD = _IS_MICROPYTHON and sys.platform not in ("linux", "darwin")


class Failure(Exception):
    """An operation raises this to refuse a call. `code` is one of `ERRORS`, and a model reads `message`."""

    def __init__(self, code: str, message: str, details: "Fields | None" = None) -> None:
        if code not in ERRORS:
            raise ValueError(f"{code} is not one of {', '.join(ERRORS)}")
        self.code = code
        self.message = message
        self.details = _jsonable(details or {})

    def to_json(self) -> "Fields":
        number, is_retryable = ERRORS[self.code]
        data = _merged(self.details, {"bmahs_code": self.code, "retryable": is_retryable})
        return {"code": number, "message": self.message, "data": data}


class Field:
    """An argument or a result. An argument is required unless it has a `default`."""

    type_name = ""
    python_types: "tuple[type, ...]" = ()

    def __init__(
        self,
        description: str,
        min: "float | None" = None,
        max: "float | None" = None,
        *,
        unit: "str | None" = None,
        enum: "list[str] | None" = None,
        default: object = None,
    ) -> None:
        if (min is not None or max is not None) and int not in self.python_types:
            raise ValueError("only an Int or a Number has bounds")
        if enum is not None and str not in self.python_types:
            raise ValueError("only a String has an enum")
        self.description = description
        self.min = min
        self.max = max
        self.unit = unit
        self.enum = enum
        self.default = default

    def declare(self, name: str, is_argument: bool) -> "Fields":
        fields: Fields = {"name": name, "type": self.type_name, "description": self.description, "unit": self.unit}
        fields.update({"min": self.min, "max": self.max, "enum": self.enum})
        if is_argument:
            fields.update({"required": self.default is None, "default": self.default})
        return _without_none(fields)

    def check(self, name: str, value: "Any") -> object:
        """Returns the value that the operation gets, or raises a `Failure`."""
        if value is None:
            if self.default is None:
                raise Failure("bad-arg", f"The argument {name} is required.")
            return self.default
        # This compares exact types, because Python counts True as an integer.
        if type(value) not in self.python_types or not _is_finite(value):
            raise Failure("bad-arg", f"The argument {name} must be of type {self.type_name}.")
        if self.min is not None and value < self.min:
            raise Failure("bad-arg", f"The argument {name} must be at least {self.min}.")
        if self.max is not None and value > self.max:
            raise Failure("bad-arg", f"The argument {name} must be at most {self.max}.")
        if self.enum is not None and value not in self.enum:
            raise Failure("bad-arg", f"The argument {name} must be one of: {', '.join(self.enum)}.")
        return value


class Bool(Field):
    type_name = "bool"
    python_types = (bool,)


class Int(Field):
    type_name = "int"
    python_types = (int,)


class Number(Field):
    type_name = "number"
    python_types = (int, float)


class String(Field):
    type_name = "string"
    python_types = (str,)


class Device:
    """One device. Its `id` must be unique on the network, and must never change.

    Any agent may control it at any time, unless it is `exclusive`. Then it obeys one agent until that releases it.
    """

    def __init__(
        self, id: str, type: str, name: str, summary: str, *, model: str = "", exclusive: bool = False
    ) -> None:
        if not 0 < len(id) < 64 or not _consists_of(id.lower(), "-"):
            raise ValueError("an id has 1 to 63 letters, digits and hyphens")
        if not type or not _consists_of(type, "-_"):
            raise ValueError("a type is an English word in lower case, such as light")
        if not 0 < len(name) <= 60 or not summary:
            raise ValueError("a device needs a name of at most 60 characters, and a summary")
        self._identity = {"id": id, "type": type, "service": type + "/1", "name": name, "summary": summary}
        self._identity["model"] = model or name
        self._occupancy = _Occupancy(exclusive)
        self._operations: dict[str, _Operation] = {}
        self._readings: dict[str, Field] = {}
        self._reading_interval = 0.0
        self._last_readings: Fields | None = None
        self._connections: list[_Connection] = []
        self._slow_calls: list[asyncio.Task[None]] = []
        self._instance = _random_hex(8)
        self._address = "127.0.0.1"
        self._port = 0
        self._discovery = _Discovery(self)
        self._add_common_operations()

    def operation(
        self, doc: str, *, returns: "dict[str, Field] | None" = None, read_only: bool = False, **args: Field
    ) -> "Callable[[Function], Function]":
        """Makes a function an operation of the same name. Each further keyword declares one of its arguments.

        The function may be `async`. It may return a dict with the fields that `returns` declares. False is a failure.
        """

        def add(function: "Function") -> "Function":
            self._add(function.__name__, _Operation(doc, function, args, returns or {}, read_only))
            return function

        return add

    def status(self, every: float = 2, **readings: Field) -> "Callable[[Function], Function]":
        """Makes a function the operation `status`. It returns a dict with the `readings`, as they are now.

        It is also called after each control, and `every` so many seconds while a client is connected. Clients are told
        of whatever has changed. It must not be `async`.
        """

        def add(function: "Function") -> "Function":
            self._add("status", _Operation("Reads the present state.", function, {}, readings, True))
            self._readings = readings
            self._reading_interval = every
            return function

        return add

    def emit(self, event: str, **fields: object) -> None:
        """Tells the connected clients that something has happened, such as a press. Do not call it in an interrupt."""
        line = _encode({"jsonrpc": "2.0", "method": "event", "params": _merged(_jsonable(fields), {"event": event})})
        for connection in self._connections:
            # The Python gateway would take an event for the reply to its one request.
            if connection.has_had_reply:
                connection.send(line)

    def run(self, *tasks: "Awaitable[object]") -> None:
        """Serves until the program is interrupted. The coroutines in `tasks` run beside it, and may `emit` events."""
        if not _IS_MICROPYTHON:
            import signal

            signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            asyncio.run(self._serve(tasks))
        except KeyboardInterrupt:
            pass
        finally:
            self._discovery.say_goodbye()

    def _add(self, name: str, operation: "_Operation") -> None:
        if name in self._operations or not _consists_of(name, "._"):
            raise ValueError(f"the name {name} is taken, or is not in lower case")
        for field in list(operation.args) + list(operation.returns):
            if field in RESERVED_NAMES:
                raise ValueError(f"the protocol keeps the name {field} for itself")
        self._operations[name] = operation

    def _add_common_operations(self) -> None:
        self._add("describe", _Operation("Describes the device and its operations.", self._describe, {}, {}, True))
        self._add("info", _Operation("Tells what the device is.", self._info, {}, {}, True))
        self._add("who", _Operation("Tells who holds the device.", self._who, {}, {}, True))
        if self._occupancy.is_exclusive:
            ttl = Int("The length of the lease. 9999 means no end.", 10, ENDLESS_LEASE, unit="s", default=DEFAULT_LEASE)
            self._add("occupy", _Operation("Takes the device for one agent.", self._occupancy.occupy, {"ttl": ttl}))
            self._add("release", _Operation("Gives the device back.", self._occupancy.release))

    def _info(self) -> "Fields":
        return _merged(self._identity, self._occupancy.to_json())

    def _who(self) -> "Fields":
        return _merged(self._info(), {"streams": []})

    def _describe(self) -> "Fields":
        if self._occupancy.is_exclusive:
            advice = "Occupy the device before you control it, and release it afterwards."
        else:
            advice = "Call any operation directly; the latest command wins."
        security = {"deny": ["write-filesystem", "exec", "network-fetch", "cloud-upload"], "allow": ["local-control"]}
        notes = {"notes": "It does what its operations say, and nothing else."}
        operations = []
        for name in sorted(self._operations):
            # A control's reply has the readings too.
            operation = self._operations[name]
            is_control = not operation.is_read_only and name not in ("occupy", "release")
            operations.append(operation.declare(name, self._readings if is_control else {}))
        description = {
            "constraint": advice,
            "hint": advice,
            "operations": operations,
            "security": _merged(self._security(), security, notes),
            "notifications": ["event"],
            "instance": self._instance,
        }
        return _merged(self._announcement(), description)

    def _security(self) -> "Fields":
        return {"scope": "lan", "auth": "none", "occupancy": self._occupancy.mode}

    def _announcement(self) -> "Fields":
        reach = {
            "protocol": PROTOCOL,
            "ip": self._address,
            "port": self._port,
            "control": f"tcp://{self._address}:{self._port}",
            "capabilities": sorted(self._operations),
            "security": self._security(),
        }
        return _merged(self._info(), reach)

    async def _serve(self, tasks: "tuple[Awaitable[object], ...]") -> None:
        is_discoverable = _IS_BOARD or os.getenv("BMAHS_DISCOVERY") != "off"
        host = "0.0.0.0" if is_discoverable else "127.0.0.1"
        for port in CONTROL_PORTS:
            try:
                server = await asyncio.start_server(self._serve_connection, host, port)
                break
            except OSError:
                if port == CONTROL_PORTS[-1]:
                    raise
        self._port = port
        jobs = [self._watch_readings(), self._occupancy.watch_lease()] + list(tasks)
        if is_discoverable:
            jobs.append(self._discovery.run())
        else:
            self._move_to(host)
        try:
            await asyncio.gather(*jobs)
        finally:
            server.close()

    def _move_to(self, address: str) -> None:
        self._address = address
        _log(f"{self._identity['id']} tcp://{address}:{self._port}")

    async def _serve_connection(self, reader: "Any", writer: "Any") -> None:
        connection = _Connection(reader, writer)
        tasks = []
        if _is_local(_ip_of(writer.get_extra_info("peername")), self._address):
            self._make_room()
            self._connections.append(connection)
            connection.send(_encode({"jsonrpc": "2.0", "method": "hello", "params": self._describe()}))
            tasks = [asyncio.create_task(connection.write()), asyncio.create_task(self._read_requests(connection))]
        else:
            connection.closed.set()
        try:
            await connection.closed.wait()
            for task in tasks:
                task.cancel()
            self._connections = [other for other in self._connections if other is not connection]
            writer.close()
            await writer.wait_closed()
        except (OSError, asyncio.CancelledError):
            pass

    def _make_room(self) -> None:
        """Closes the connection that has been quiet for longest, since a client that has lost its Wi-Fi never does."""
        if len(self._connections) >= MAX_CONNECTIONS:
            self._connections.pop(0).closed.set()

    async def _read_requests(self, connection: "_Connection") -> None:
        try:
            while True:
                line = await connection.read_line()
                if line is None:
                    break
                if connection in self._connections:
                    self._connections.remove(connection)
                    self._connections.append(connection)
                self._answer(connection, line)
                await connection.is_flushed.wait()
            # A client may close its half of the connection, and still wait for its replies.
            while connection.slow_calls or not connection.is_flushed.is_set():
                await asyncio.sleep(0.05)
        except OSError:
            pass
        finally:
            connection.closed.set()

    def _answer(self, connection: "_Connection", line: bytes) -> None:
        call = _Call(connection)
        try:
            call.parse(line)
            result = self._start(call)
        except Exception as error:
            self._fail(call, error)
            return
        # Only a coroutine has `send`. It gets a task of its own, so that "stop" need not wait behind "move".
        if hasattr(result, "send"):
            connection.slow_calls += 1
            self._slow_calls.append(asyncio.create_task(self._finish_slowly(call, result)))
        else:
            self._finish(call, result)

    def _start(self, call: "_Call") -> "Any":
        """Checks a call, and runs its function."""
        operation = self._operations.get(call.method)
        if operation is None:
            raise Failure("unknown-action", "The device has no such operation. The method describe lists them.")
        # The arguments come first, so that a mistake occupies nothing.
        args = {name: field.check(name, call.params.get(name)) for name, field in operation.args.items()}
        if call.method in ("occupy", "release") and self._occupancy.is_exclusive:
            return operation.function(call.agent(), call.params.get("token"), **args)
        if not operation.is_read_only:
            call.is_control = True
            had_holder = self._occupancy.holder is not None
            call.token = self._occupancy.admit(call.agent(), call.params.get("token"))
            call.has_occupied = call.token is not None and not had_holder
        result = operation.function(**args)
        if hasattr(result, "send") and len(self._slow_calls) >= MAX_SLOW_CALLS:
            result.close()
            raise Failure("busy", "Too many calls are running.")
        return result

    async def _finish_slowly(self, call: "_Call", coroutine: "Awaitable[Any]") -> None:
        try:
            result = await coroutine
        except asyncio.CancelledError:
            self._fail(call, Failure("bad-state", "It was stopped before it had finished."))
        except Exception as error:
            self._fail(call, error)
        else:
            self._finish(call, result)
        call.connection.slow_calls -= 1
        self._slow_calls = [task for task in self._slow_calls if task is not asyncio.current_task()]

    def _finish(self, call: "_Call", result: "Any") -> None:
        if result is False or (isinstance(result, dict) and result.get("ok") is False):
            self._fail(call, ValueError(f"it returned {result!r}"))
            return
        try:
            fields = {} if result is None or result is True else _jsonable(dict(result))
        except Exception as error:
            if not call.is_control:
                self._fail(call, error)
                return
            # The control has been carried out, and an error would invite the caller to repeat it.
            _log(f"the result of {call.method} was left out: {error!r}")
            fields = {}
        readings = self._read() if call.is_control else None
        call.reply("result", _merged(readings or {}, fields, _without_none({"token": call.token})))
        # A client now knows what `status` has said, so a change back must be told even if no poll saw this one.
        self._publish(fields if call.method == "status" and self._readings else readings)

    def _fail(self, call: "_Call", error: Exception) -> None:
        if not isinstance(error, Failure):
            # The client is not shown the error, which may hold paths or secrets.
            _log(f"{call.method} failed: {error!r}")
            error = Failure("internal-error", "The device failed while it carried out the call.")
        # An error carries no token, so its caller could never give the device back.
        if call.has_occupied and self._occupancy.token == call.token:
            self._occupancy.free()
        call.reply("error", error.to_json())
        if call.is_control:
            self._publish(self._read())

    def _read(self) -> "Fields | None":
        """Returns the readings, unless there are none or they cannot be had."""
        if not self._readings:
            return None
        try:
            return dict(_jsonable(self._operations["status"].function()))
        except Exception as error:
            _log(f"status failed: {error!r}")
            return dict.fromkeys(self._readings) if self._last_readings else None

    def _publish(self, readings: "Fields | None") -> None:
        if readings is None or readings == self._last_readings:
            return
        self._last_readings = readings
        described = {}
        for name, field in self._readings.items():
            described[name] = _merged({"value": readings.get(name)}, _without_none({"unit": field.unit}))
        self.emit("readings", readings=described)

    async def _watch_readings(self) -> None:
        while self._readings:
            await asyncio.sleep(self._reading_interval)
            if self._connections:
                self._publish(self._read())
            else:
                self._last_readings = None


class _Operation:
    def __init__(
        self,
        description: str,
        function: "Function",
        args: "dict[str, Field] | None" = None,
        returns: "dict[str, Field] | None" = None,
        is_read_only: bool = False,
    ) -> None:
        self.description = description
        self.function = function
        self.args = args or {}
        self.returns = returns or {}
        self.is_read_only = is_read_only

    def declare(self, name: str, readings: "dict[str, Field]") -> "Fields":
        returns = _merged(readings, self.returns)
        return {
            "name": name,
            "description": self.description,
            "args": [self.args[key].declare(key, True) for key in sorted(self.args)],
            "result": "Its fields tell what was asked." if self.is_read_only else "It has been done.",
            "returns": [returns[key].declare(key, False) for key in sorted(returns)],
            "read_only": self.is_read_only,
        }


class _Call:
    """One request, from its line to its reply."""

    def __init__(self, connection: "_Connection") -> None:
        self.connection = connection
        self.id: int | str | None = None
        self.method = ""
        self.params: Fields = {}
        self.is_control = False
        self.token: str | None = None
        self.has_occupied = False

    def parse(self, line: bytes) -> None:
        if len(line) > MAX_REQUEST_BYTES:
            raise Failure("invalid-request", f"A request may have {MAX_REQUEST_BYTES} bytes at most.")
        request = _decode(line)
        if request is None:
            raise Failure("parse-error", "The line is not JSON.")
        if not isinstance(request, dict):
            raise Failure("invalid-request", "A request is one JSON object.")
        if type(request.get("id")) in (int, str):
            self.id = _without_surrogates(request["id"])
        if self.id is None or request.get("jsonrpc") != "2.0" or not isinstance(request.get("method"), str):
            raise Failure("invalid-request", 'A request needs "jsonrpc": "2.0", an id and a method.')
        self.method = request["method"]
        params = request.get("params", {})
        if not isinstance(params, dict):
            raise Failure("invalid-request", "The params must be an object.")
        self.params = {name: _without_surrogates(value) for name, value in params.items()}

    def agent(self) -> str:
        agent = self.params.get("agent") or "anonymous"
        if not isinstance(agent, str) or len(_encode(agent)) > MAX_AGENT_BYTES:
            raise Failure("bad-arg", f"The agent must be a text of less than {MAX_AGENT_BYTES} bytes.")
        return agent

    def reply(self, key: str, fields: "Fields") -> None:
        self.connection.send(_encode({"jsonrpc": "2.0", "id": self.id, key: fields}))
        self.connection.has_had_reply = True


class _Occupancy:
    """Who holds the device. A lease is timed by ticks, so it is right even if the clock was never set."""

    def __init__(self, is_exclusive: bool) -> None:
        self.is_exclusive = is_exclusive
        self.mode = "exclusive" if is_exclusive else "last-wins"
        self.holder: str | None = None
        self.token: str | None = None
        self._event = "online"
        self._lease_seconds = 0
        self._renewed = 0

    def to_json(self) -> "Fields":
        self._expire()
        fields = {"occupancy": self.mode, "state": "online", "event": self._event, "holder": self.holder}
        return _without_none(_merged(fields, {"busy": self.token is not None}, self._lease()))

    def admit(self, agent: str, token: object) -> "str | None":
        """Lets a control pass, or raises a `Failure`. Returns the token, if the device is exclusive."""
        if not self.is_exclusive:
            self.holder = agent
            return None
        self._expire()
        self.occupy(agent, token, self._lease_seconds or DEFAULT_LEASE)
        return self.token

    def occupy(self, agent: str, token: object, ttl: int) -> "Fields":
        self._check(agent, token)
        if self.token is None:
            self.holder = agent
            self.token = _random_hex(16)
            self._event = "occupy"
        self._lease_seconds = ttl
        self._renewed = _ticks()
        return _merged(self.to_json(), {"token": self.token})

    def release(self, agent: str, token: object) -> "Fields":
        self._check(agent, token)
        self.free()
        return self.to_json()

    def free(self) -> None:
        self.holder = None
        self.token = None
        self._event = "release"
        self._lease_seconds = 0

    async def watch_lease(self) -> None:
        """Ends a lease on time, since ticks wrap round after some days."""
        while self.is_exclusive:
            await asyncio.sleep(1)
            self._expire()

    def _check(self, agent: str, token: object) -> None:
        self._expire()
        if token == self.token and self.holder in (None, agent):
            return
        if self.holder in (None, agent) or token == self.token:
            raise Failure("unauthorized", "The token is missing, has expired, or belongs to another agent.")
        details = {"holder": self.holder, "until": self._lease()["until"]}
        raise Failure("occupied", "Another agent holds the device.", details)

    def _lease(self) -> "Fields":
        if self.token is None:
            return {}
        until = 0
        if self._lease_seconds != ENDLESS_LEASE:
            until = _unix_time() + self._lease_seconds - _ms_since(self._renewed) // 1000
        return {"until": until, "lease_security": self._lease_seconds}

    def _expire(self) -> None:
        is_timed = self.token is not None and self._lease_seconds != ENDLESS_LEASE
        if is_timed and _ms_since(self._renewed) >= self._lease_seconds * 1000:
            self.free()


class _Connection:
    """The lines to and from one client."""

    def __init__(self, reader: "Any", writer: "Any") -> None:
        self.has_had_reply = False
        self.slow_calls = 0
        self.closed = asyncio.Event()
        self.is_flushed = asyncio.Event()
        self._reader = reader
        self._writer = writer
        self._received = b""
        self._unsent: list[bytes] = []
        self._has_unsent = asyncio.Event()

    async def read_line(self) -> "bytes | None":
        """Returns None at the end. Of a line that is too long it keeps only enough to show that."""
        while b"\n" not in self._received:
            more = await self._reader.read(512)
            if not more:
                return None
            self._received = self._received[: MAX_REQUEST_BYTES + 1] + more
        line, self._received = self._received.split(b"\n", 1)
        return line

    def send(self, line: bytes) -> None:
        # Closing tells a client that does not read that it has missed something. Dropping a line would not.
        if sum(len(unsent) for unsent in self._unsent) >= MAX_UNSENT_BYTES:
            _log("A connection was closed, since too much was waiting to be sent.")
            self.closed.set()
            return
        self._unsent.append(line + b"\n")
        self.is_flushed.clear()
        self._has_unsent.set()

    async def write(self) -> None:
        try:
            while True:
                await self._has_unsent.wait()
                # Lines that are ready go out together, or TCP would hold the second back until the first is confirmed.
                lines = b"".join(self._unsent)
                self._unsent = []
                self._has_unsent.clear()
                self._writer.write(lines)
                await self._writer.drain()
                if not self._unsent:
                    self.is_flushed.set()
        except OSError:
            self.closed.set()


class _Discovery:
    """Announces the device, and answers queries. It polls, since MicroPython's asyncio has no datagrams."""

    POLL_MS = 20
    ADDRESS_CHECK_MS = 1000

    def __init__(self, device: Device) -> None:
        self._device = device
        self._sockets: list[socket.socket] = []
        self._address: str | None = None
        self._last_announce = 0
        self._announced_holder: str | None = None
        self._burst_left = 0
        # These hold the tick at which each sender was last answered, and the tick and delay of each answer to come.
        self._askers: dict[str, int] = {}
        self._answers: list[tuple[int, int]] = []

    async def run(self) -> None:
        if _own_address(self._device._port) is None:
            _log("There is no network with a default route yet. The device will be announced when there is one.")
        while True:
            try:
                await self._follow_address()
                checked = _ticks()
                while self._address is not None and _ms_since(checked) < self.ADDRESS_CHECK_MS:
                    self._read_queries()
                    self._announce_if_due()
                    await asyncio.sleep(self.POLL_MS / 1000)
            except OSError:
                # The network has gone. The group is joined anew when it is back.
                self._close()
            if self._address is None:
                await asyncio.sleep(self.ADDRESS_CHECK_MS / 1000)

    def say_goodbye(self) -> None:
        if self._address is None:
            return
        goodbye = _merged(self._header("goodbye"), {"state": "offline", "event": "offline"})
        try:
            self._send(goodbye)
            time.sleep(0.3)
            self._send(goodbye)
        except OSError:
            pass
        self._close()

    async def _follow_address(self) -> None:
        address = _own_address(self._device._port)
        if address == self._address:
            return
        self._close()
        if address is None:
            return
        self._sockets.append(_join_group(DISCOVERY_PORT))
        self._sockets.append(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
        _set_hops(self._sockets[1], 2)
        self._address = address
        self._device._move_to(address)
        self._burst_left = 3
        self._announce()

    def _close(self) -> None:
        for each in self._sockets:
            each.close()
        self._sockets = []
        self._address = None
        self._askers = {}
        self._answers = []

    def _read_queries(self) -> None:
        self._askers = {asker: tick for asker, tick in self._askers.items() if _ms_since(tick) < 1000}
        # A crowded network must not keep the device from its calls.
        for _ in range(64):
            try:
                datagram = self._sockets[0].recv(MAX_DATAGRAM_BYTES)
            except OSError:
                return
            # Most datagrams are others' announces, which are not worth parsing.
            query = _decode(datagram) if b'"query"' in datagram else None
            if isinstance(query, dict) and self._is_wanted_by(query):
                asker = str(query.get("id"))[:64]
                if asker not in self._askers and len(self._askers) < MAX_ASKERS:
                    self._askers[asker] = _ticks()
                    self._answers.append((_ticks(), 20 + os.urandom(1)[0] % 60))

    def _is_wanted_by(self, query: "Fields") -> bool:
        is_bmahs = query.get("version") == 1 and str(query.get("protocol")).startswith("bmahs")
        if not is_bmahs or query.get("kind") != "query":
            return False
        wanted = [name.strip() for name in str(query.get("want") or "*").lower().split(",")]
        return any(name in ("*", "bmahs", self._device._identity["type"]) for name in wanted)

    def _announce_if_due(self) -> None:
        waiting = [(tick, delay) for tick, delay in self._answers if _ms_since(tick) < delay]
        is_answer_due = len(waiting) < len(self._answers)
        self._answers = waiting
        period = 300 if self._burst_left else HEARTBEAT_MS
        has_changed = self._device._occupancy.holder != self._announced_holder
        if is_answer_due or has_changed or _ms_since(self._last_announce) >= period:
            self._announce()

    def _announce(self) -> None:
        announce = _merged(self._device._announcement(), self._header("announce"))
        if len(_encode(announce)) > MAX_DATAGRAM_BYTES:
            # The hello has these in full.
            announce["summary"] = announce["summary"][:30]
            announce["model"] = announce["model"][:20]
            announce["capabilities"] = ["describe", "info", "who"]
        self._send(announce)
        self._announced_holder = announce.get("holder")
        self._last_announce = _ticks()
        self._burst_left = max(self._burst_left - 1, 0)

    def _header(self, kind: str) -> "Fields":
        id = self._device._identity["id"]
        return {"version": 1, "protocol": PROTOCOL, "kind": kind, "timestamp": _unix_time(), "id": id}

    def _send(self, message: "Fields") -> None:
        self._sockets[1].sendto(_encode(message), _socket_address(GROUP, DISCOVERY_PORT))


def _own_address(spare_port: int) -> "str | None":
    """Returns this machine's IPv4 address on the network of its default route, if it has one."""
    if _IS_BOARD:
        station = __import__("network").WLAN(0)
        return station.ifconfig()[0] if station.isconnected() else None
    probe = None
    try:
        if _IS_MICROPYTHON:
            # Its sockets cannot tell their address, so this one hears it from a datagram that never leaves the machine.
            probe = _join_group(spare_port)
            _set_hops(probe, 0)
            probe.settimeout(0.1)
            probe.sendto(b"?", _socket_address(GROUP, spare_port))
            address = _ip_of(probe.recvfrom(1)[1])
        else:
            probe = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
            probe.connect((GROUP, DISCOVERY_PORT))
            address = _ip_of(probe.getsockname())
        return None if address.startswith("0.") or address.startswith("127.") else address
    except OSError:
        return None
    finally:
        if probe is not None:
            probe.close()


def _join_group(port: int) -> socket.socket:
    member = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    try:
        member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "SO_REUSEPORT"):
            member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        member.bind(_socket_address("0.0.0.0", port))
        member.setsockopt(0, socket.IP_ADD_MEMBERSHIP, bytes(int(part) for part in GROUP.split(".")) + bytes(4))
        member.setblocking(False)
    except OSError:
        member.close()
        raise
    return member


def _set_hops(sender: socket.socket, hops: int) -> None:
    # A board has no such option. MicroPython on a computer has it, but not its name.
    if not _IS_BOARD:
        sender.setsockopt(0, getattr(socket, "IP_MULTICAST_TTL", 33 if sys.platform == "linux" else 10), hops)


def _socket_address(ip: str, port: int) -> "Any":
    return socket.getaddrinfo(ip, port, socket.AF_INET, socket.SOCK_DGRAM)[0][-1]


def _ip_of(address: "Any") -> str:
    if isinstance(address, tuple):
        return str(address[0])
    # MicroPython on a computer gives the bytes of a `sockaddr_in`. A client that has already gone has no address.
    return ".".join(str(byte) for byte in (address or bytes(8))[4:8])


def _is_local(ip: str, own_ip: str) -> bool:
    first, second, third, _ = (int(part) for part in ip.split("."))
    if first in (10, 127) or (first, second) in ((192, 168), (169, 254)) or (first == 172 and 16 <= second < 32):
        return True
    return own_ip.startswith(f"{first}.{second}.{third}.")


def _ticks() -> int:
    clock: Any = time
    return int(clock.ticks_ms() if _IS_MICROPYTHON else time.monotonic() * 1000)


def _ms_since(tick: int) -> int:
    clock: Any = time
    return int(clock.ticks_diff(_ticks(), tick) if _IS_MICROPYTHON else _ticks() - tick)


def _unix_time() -> int:
    """Returns the time, which is wrong on a board whose clock is not set. It is only ever shown, and never used."""
    seconds_from_1970_to_2000 = 946_684_800
    return int(time.time()) + (seconds_from_1970_to_2000 if time.gmtime(0)[0] == 2000 else 0)


def _encode(message: object) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def _decode(data: bytes) -> object:
    """Returns None for anything that is not JSON."""
    try:
        return json.loads(data.decode())
    except (ValueError, RuntimeError, MemoryError):
        return None


def _without_surrogates(value: "Any") -> "Any":
    """Joins the halves in which JSON escapes an emoji. MicroPython keeps them apart, and would send broken UTF-8."""
    if not isinstance(value, str) or not any(0xD800 <= ord(character) <= 0xDFFF for character in value):
        return value
    codes: list[int] = []
    for code in map(ord, value):
        if codes and 0xD800 <= codes[-1] < 0xDC00 <= code <= 0xDFFF:
            codes[-1] = 0x10000 + (codes[-1] - 0xD800) * 0x400 + code - 0xDC00
        else:
            codes.append(code)
    return "".join("?" if 0xD800 <= code <= 0xDFFF else chr(code) for code in codes)


def _jsonable(value: "Any") -> "Any":
    """Returns a copy that JSON can hold, with null for a number that is not finite. MicroPython checks neither."""
    if isinstance(value, dict):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_jsonable(item) for item in value]
    if value is None or isinstance(value, (bool, int, float, str)):
        return value if _is_finite(value) else None
    raise TypeError(f"JSON cannot hold {type(value)}")


def _is_finite(value: object) -> bool:
    return not isinstance(value, float) or value - value == 0


def _consists_of(text: str, punctuation: str) -> bool:
    return all(character in "abcdefghijklmnopqrstuvwxyz0123456789" + punctuation for character in text)


def _merged(*parts: "dict[str, Any]") -> "Fields":
    merged: Fields = {}
    for part in parts:
        merged.update(part)
    return merged


def _without_none(fields: "Fields") -> "Fields":
    return {key: value for key, value in fields.items() if value is not None}


def _random_hex(size: int) -> str:
    return os.urandom(size).hex()


def _log(text: str) -> None:
    print(text, file=sys.stderr)
