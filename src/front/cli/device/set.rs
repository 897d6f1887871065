//! `device set`: its flags, and asking for a key.

use std::{error::Error, num::NonZeroU32};

use bmahs_gateway::{
    change::{DeviceChange, Edit},
    config::stored::DeviceKey,
    manage::DeviceRequest,
};
use bmahs_protocol::Fields;
use jiff::SignedDuration;

use super::list;
use crate::front::cli::ask;

#[derive(clap::Args)]
#[command(override_usage = "bmahs-mcp device set <DEVICE> <SETTING>...")]
pub struct Set {
    /// Its id, address or exact name
    device: String,
    /// These are taken only to be refused. clap would quote them, and one may be a key.
    #[arg(hide = true)]
    stray_words: Vec<String>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten, next_help_heading = "Settings")]
    flags: Flags,
}

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
struct Flags {
    /// What to call it
    #[arg(long)]
    name: Option<String>,
    /// The room that it is in
    #[arg(long)]
    room: Option<String>,
    /// Anything that a model should know of it
    #[arg(long)]
    note: Option<String>,
    /// Ask for the key of a Bluetooth sensor that encrypts, or read it from standard input
    #[arg(long)]
    key: bool,
    /// Let a Bluetooth device's own operations control it. This grants no raw writes and no pairing
    #[arg(long)]
    allow_writes: bool,
    /// Read it this often, such as 600 (seconds) or 10m
    #[arg(long, value_name = "TIME", value_parser = parse_interval)]
    read_every: Option<NonZeroU32>,
    /// Keep it out of every list, and refuse every call
    #[arg(long)]
    hidden: bool,

    /// Remove its name
    #[arg(long, conflicts_with = "name")]
    no_name: bool,
    /// Remove its room
    #[arg(long, conflicts_with = "room")]
    no_room: bool,
    /// Remove its note
    #[arg(long, conflicts_with = "note")]
    no_note: bool,
    /// Remove its key
    #[arg(long, conflicts_with = "key")]
    no_key: bool,
    /// Take back the grant of writes
    #[arg(long, conflicts_with = "allow_writes")]
    no_allow_writes: bool,
    /// Stop reading it at intervals
    #[arg(long, conflicts_with = "read_every")]
    no_read_every: bool,
    /// Show it again
    #[arg(long, conflicts_with = "hidden")]
    no_hidden: bool,
}

impl Set {
    /// Returns the request that the flags stand for. It asks for the key, if one is to be set.
    pub(super) fn into_request(self) -> Result<DeviceRequest, Box<dyn Error>> {
        let flags = self.flags;
        if !self.stray_words.is_empty() && flags.key {
            let message = "--key takes no value, since other users can see a command line and the shell keeps it. \
                           Run `bmahs-mcp device set DEVICE --key`, which asks for the key or reads it from a pipe";
            return Err(message.into());
        }
        if !self.stray_words.is_empty() {
            return Err("give one device, and put quotes around a text that has spaces".into());
        }
        let key = if flags.key { Some(DeviceKey::new(&ask::key("sensor")?)) } else { None };
        let change = DeviceChange {
            name: edit(flags.name, flags.no_name),
            room: edit(flags.room, flags.no_room),
            note: edit(flags.note, flags.no_note),
            key: edit(key, flags.no_key),
            read_every: edit(flags.read_every, flags.no_read_every),
            allow_writes: switch(flags.allow_writes, flags.no_allow_writes),
            hidden: switch(flags.hidden, flags.no_hidden),
        };
        Ok(DeviceRequest::Set { device: self.device, change })
    }
}

pub(super) fn print(device: &Fields) {
    list::print_table(std::slice::from_ref(device));
}

fn edit<T>(value: Option<T>, is_removed: bool) -> Edit<T> {
    match value {
        Some(value) => Edit::Set(value),
        None if is_removed => Edit::Remove,
        None => Edit::Keep,
    }
}

fn switch(is_on: bool, is_off: bool) -> Option<bool> {
    if is_on || is_off { Some(is_on) } else { None }
}

fn parse_interval(text: &str) -> Result<NonZeroU32, String> {
    let expected = || "expected whole seconds, from 1, or a time such as 10m or 2h".to_owned();
    if let Ok(seconds) = text.parse() {
        return Ok(seconds);
    }
    let interval = text.parse::<SignedDuration>().map_err(|_| expected())?;
    match u32::try_from(interval.as_secs()) {
        Ok(seconds) if interval.subsec_nanos() == 0 => NonZeroU32::new(seconds).ok_or_else(expected),
        _ => Err(expected()),
    }
}
