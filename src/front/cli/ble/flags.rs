//! Flags that several commands have, live and in a replay.

#[derive(clap::Args)]
pub struct CharacteristicFlag {
    /// Its UUID, with #2 after it for the second of several
    #[arg(long, value_name = "UUID")]
    pub characteristic: String,
}

#[derive(clap::Args)]
pub struct CharacteristicsFlag {
    /// Only this one; it can be repeated
    #[arg(long = "characteristic", value_name = "UUID")]
    pub characteristics: Vec<String>,
}

#[derive(clap::Args)]
pub struct Page {
    /// The most characteristics to read
    #[arg(long, value_name = "COUNT", default_value_t = 32, allow_negative_numbers = true)]
    pub max_reads: i64,
    /// How many to skip
    #[arg(long, value_name = "COUNT", default_value_t = 0, allow_negative_numbers = true)]
    pub read_offset: i64,
    /// Put the GATT table in the JSON (the default)
    #[arg(long, overrides_with = "no_include_profile")]
    include_profile: bool,
    /// Leave it out
    #[arg(long)]
    pub no_include_profile: bool,
}

#[derive(clap::Args)]
pub struct Filters {
    /// Only peripherals with this in their name
    #[arg(long, value_name = "TEXT")]
    pub name_contains: Option<String>,
    /// Only peripherals that advertise this service
    #[arg(long, value_name = "UUID")]
    pub service: Option<String>,
}
