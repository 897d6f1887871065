//! The BMAHS protocol in all its dialects, without sockets or clocks.
