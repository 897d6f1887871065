"""A thermometer that raises an alarm. It makes its temperature up; a real one would read a chip in `measure`."""

import asyncio
import random

from bmahs import Device, Number

sensor = Device("shed-thermometer", "sensor", "Shed thermometer", "An example whose temperature is made up.")


def measure() -> float:
    return round(random.uniform(-1, 5), 1)


@sensor.status(every=5, temperature=Number("The temperature of the air.", unit="°C"))
def status() -> dict[str, float]:
    return {"temperature": measure()}


async def watch_for_frost() -> None:
    was_freezing = False
    while True:
        is_freezing = measure() < 0
        if is_freezing and not was_freezing:
            sensor.emit("frost")
        was_freezing = is_freezing
        await asyncio.sleep(10)


sensor.run(watch_for_frost())
