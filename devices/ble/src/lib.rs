//! Bluetooth LE peripherals as BMAHS devices.
