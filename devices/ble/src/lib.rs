//! Bluetooth LE peripherals as BMAHS devices.

pub mod decode;
