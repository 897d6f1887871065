#![no_main]

bmahs_fuzz::program!();
