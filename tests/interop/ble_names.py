"""Puts the readings of other projects' decoders into our names and units."""

import re
from typing import Any


def _pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


# Each pair is their name and ours. A family's own pairs come before those for all.
NAMES = {
    "": _pairs(
        """weight=mass non_stabilized_weight=live_mass non_stabilized_mass=live_mass mass_non_stabilized=live_mass
        co2=carbon_dioxide battery_percent=battery battery_voltage=voltage water_leak=wet gravity=specific_gravity
        bed_occupancy=occupancy toothbrush=brushing
        magnetic_field_detected=magnet_detected tvoc=volatile_organic_compounds aqi=air_quality_index"""
    ),
    "aranet": _pairs(
        "interval=measurement_interval radon_concentration=radon radiation_rate=dose_rate radiation_total=dose"
    ),
    "atc": _pairs("opening=reed_switch"),
    "chefiq": _pairs("meat_temperature=food_temperature")
    | {f"probe_tip_{n}_temperature": f"tip_temperature_{n}" for n in range(1, 5)}
    | {f"temperature_probe_{n}": f"tip_temperature_{n}" for n in range(1, 5)},
    "eufy": _pairs("weight_kg=live_mass final_weight_kg=mass"),
    "fjaraskupan": _pairs(
        "fan_speed=fan_level light_on=lamp_on dim_level=lamp_brightness after_cooking_on=after_cooking"
    ),
    "mopeka": _pairs("tank_level=propane_level reading_quality_raw=echo_quality"),
    "oralb": _pairs("time=brushing_time toothbrush_state=state number_of_sectors=sector_count"),
    "rapt": _pairs("specific_gravity_velocity=gravity_rate"),
    "switchbot": _pairs(
        """is_on=power_on motion_detected=motion is_light=light contact_open=opening contact_timeout=door_left_open
        leak=wet tampered=tamper tamper_alarm=tamper low_battery=battery_low calibration=calibrated in_motion=moving
        cw=color_temperature status=lock_state door_open=door unclosed_alarm=door_left_open speed=fan_speed
        unlocked_alarm=left_unlocked tilted_alert=tilted work_status=status_code main_is_on=main_power_on
        aqi_level=air_quality charging=battery_charging"""
    ),
    "thermobeacon": _pairs("occupancy=button_pressed"),
    "victron": _pairs(
        """charge_state=state device_state=state charger_error=error_code remaining_minutes=time_remaining
        consumed_ampere_hours=consumed_charge battery_current=current yield_today=energy_today alarm=alarms
        external_device_load=load_current battery_temperature=temperature ac_apparent_power=apparent_power
        ac_in_state=ac_input ac_in_power=ac_input_power ac_out_power=ac_output_power off_reason=off_reasons
        warning=warnings"""
    ),
}
WORDS = _pairs(
    """whiten=whitening locking_stop=jammed_locking unlocking_stop=jammed_unlocking level_1=manual level_2=manual
    level_3=manual"""
)
# A reading of one of these names has the same unit in every family.
UNITS = _pairs(
    """temperature=°C dew_point=°C humidity=% moisture=% battery=% pressure=hPa carbon_dioxide=ppm pm25=µg/m³ voltage=V
    current=A power=W energy=kWh illuminance=lx conductivity=µS/cm mass=kg live_mass=kg impedance=Ω acceleration_x=mG"""
)
# These go from their unit to ours.
FACTORS = {"radiation_rate": 0.001, "radiation_total": 0.001, "yield_today": 0.001}


def translate(family: str, model: str, theirs: dict[str, Any]) -> dict[str, Any]:
    """Returns their values under our names. `model` is our name for it."""
    ours = {}
    for key, value in theirs.items():
        name = re.sub(r"(?<=[a-z])(?=[A-Z])| ", "_", key).lower()
        name = re.sub(r"(_port(_\d))+$", r"\2", name)
        value = getattr(value, "name", value)
        if isinstance(value, str) and not name.startswith(("port_name", "uuid", "text", "raw", "timestamp")):
            value = value.lower().replace(" ", "_")
            value = WORDS.get(value, value)
        if name in FACTORS and value is not None:
            value *= FACTORS[name]
        name = NAMES.get(family, {}).get(name) or NAMES[""].get(name, name)
        name, value = _convert(family, model, name, value)
        ours[name] = value
    return ours


def _convert(family: str, model: str, name: str, value: Any) -> tuple[str, Any]:
    match family, name:
        case "oralb", "pressure" if value in ("high", "normal"):
            return "high_pressure", value == "high"
        case "oralb", "pressure" if value.endswith("button_pressed"):
            return "button_pressed", True
        case "inkbird", "temperature_probe_1" if "IBS-TH" in model:
            return "temperature", value
        case "oralb", "sector":
            return name, None if value == "no_sector" else int(value.removeprefix("sector_"))
        case "switchbot", "position":
            return name, 100 - value
        case "switchbot", "level" if "Humidifier" in model:
            return name, {101: 33, 102: 66, 103: 100, 128: None, 228: None}.get(value, value)
        case "switchbot", "motion" if "Presence" in model:
            return "occupancy", value
        case "switchbot", "door" if "Lock" not in model:
            return "garage_door" if "Garage" in model else "window", value
        case "switchbot", "fan_speed" if "Bulb" in model:
            return "effect_speed", value
        case "victron", "alarms" | "warnings" | "off_reasons":
            return name, [] if value in (None, "no_alarm", "no_reason") else [value]
        case "victron", "error_code":
            return name, {"no_error": 0, "voltage_high": 2}.get(value, value)
        case "victron", "consumed_charge" if value:
            return name, abs(value)
    return name, value


def agree(theirs: Any, ours: Any, tolerance: float) -> bool:
    if isinstance(theirs, int | float) and isinstance(ours, int | float):
        return bool(theirs) == ours if isinstance(ours, bool) else abs(theirs - ours) <= tolerance
    return bool(theirs == ours)
