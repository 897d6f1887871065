//! A small house of virtual BMAHS devices.
