//! Write a BMAHS device, or talk to one.
