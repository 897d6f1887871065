"""A lamp. It only keeps its state; a real one would also drive a pin."""

from bmahs import Bool, Device, Int

lamp = Device("desk-lamp", "light", "Desk lamp", "A dimmable lamp on a desk.")
state = {"on": False, "level": 100}


@lamp.operation("Switches the lamp on.")
def on() -> None:
    state["on"] = True


@lamp.operation("Switches the lamp off.")
def off() -> None:
    state["on"] = False


@lamp.operation("Switches the lamp on at a brightness.", level=Int("The brightness.", 1, 100, unit="%"))
def brightness(level: int) -> None:
    state.update(on=True, level=level)


@lamp.status(on=Bool("True while it is lit."), level=Int("The brightness when it is lit.", unit="%"))
def status() -> dict[str, int]:
    return state


lamp.run()
