//! `history`: what happened, as a table or for another program.

use std::process::ExitCode;

use bmahs_device::{Context, stop_signal};
use bmahs_gateway::text;
use bmahs_protocol::{Fields, fields};
use serde_json::Value;

use super::{
    CommandEnv, Exit,
    caller::{Caller, CallerOptions, is_ok, take_objects},
    output::{self, cell},
};
use crate::tools::{
    EXPORT_TOOL,
    history::{COLUMNS, csv_line},
};

#[derive(clap::Args)]
pub struct History {
    /// Ids, names or rooms, also of devices that have left [default: the whole house]
    #[arg(value_name = "DEVICE")]
    devices: Vec<String>,
    /// The start, such as 12h, 22:00, yesterday or 2027-01-31 [default: 24h; with --csv or --json, the beginning]
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// The end [default: now]
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// Only the reading or event of this name
    #[arg(long, value_name = "NAME")]
    reading: Option<String>,
    /// Print all that is stored, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print all that is stored, one JSON object for each line
    #[arg(long)]
    json: bool,
}

impl History {
    pub async fn run(self, env: CommandEnv) -> Exit {
        let stop = stop_signal()?;
        let caller = env.caller(CallerOptions::default()).await?;
        let work = async |context: &Context| {
            let printed = if self.csv || self.json {
                self.export(&*caller, context).await
            } else {
                self.show(&*caller, context).await
            };
            let Err(failure) = printed else { return ExitCode::SUCCESS };
            print_failure(&failure);
            ExitCode::FAILURE
        };
        Ok(caller.run_and_close(stop, work).await)
    }

    fn args(&self) -> Fields {
        let mut args = fields! { "devices": self.devices };
        for (name, value) in [("since", &self.since), ("until", &self.until), ("reading", &self.reading)] {
            if let Some(value) = value {
                args.insert(name.into(), value.clone().into());
            }
        }
        args
    }

    async fn show(&self, caller: &dyn Caller, context: &Context) -> Result<(), Fields> {
        let mut result = call(caller, "bmahs_history", self.args(), context).await?;
        let names = result.shift_remove("devices").and_then(|names| names.as_object().cloned()).unwrap_or_default();
        let numbers = take_objects(&mut result, "numbers");
        let mut entries = take_objects(&mut result, "before");
        entries.extend(take_objects(&mut result, "timeline"));

        if !numbers.is_empty() {
            let header = ["DEVICE", "READING", "MIN", "MEAN", "MAX", "UNIT", "LOWEST AT", "HIGHEST AT", "RECORDED"];
            output::table(header, numbers.iter().map(|curve| number_row(curve, &names)));
        }
        if !numbers.is_empty() && !entries.is_empty() {
            output::line("");
        }
        if !entries.is_empty() {
            output::table(["TIME", "DEVICE", "WHAT", "BY"], entries.iter().map(|entry| entry_row(entry, &names)));
        }
        print_blind_spells(&result, &names);
        if let Some(Value::String(note)) = result.get("note") {
            output::note(text::plain(note));
        }
        Ok(())
    }

    async fn export(&self, caller: &dyn Caller, context: &Context) -> Result<(), Fields> {
        let mut args = self.args();
        let mut page = call(caller, EXPORT_TOOL, args.clone(), context).await?;
        if self.csv {
            output::line(COLUMNS.join(","));
        }
        let mut notes = Vec::new();
        while let Some(cursor) = page.shift_remove("cursor") {
            for row in take_objects(&mut page, "rows") {
                let line = if self.csv { csv_line(&row) } else { text::json(&row, false) };
                if !output::line(line) {
                    return Ok(());
                }
            }
            for note in page.get("notes").and_then(Value::as_array).into_iter().flatten() {
                if !notes.contains(note) {
                    output::note(note.as_str().unwrap_or_default());
                    notes.push(note.clone());
                }
            }
            args.insert("after".into(), cursor);
            page = call(caller, EXPORT_TOOL, args.clone(), context).await?;
        }
        Ok(())
    }
}

async fn call(caller: &dyn Caller, tool: &str, args: Fields, context: &Context) -> Result<Fields, Fields> {
    let result = caller.tool(tool, args, context).await;
    if is_ok(&result) { Ok(result) } else { Err(result) }
}

fn print_failure(failure: &Fields) {
    output::note(format_args!("bmahs-mcp: {}", text::plain(&cell(failure, "error"))));
    for candidate in failure.get("candidates").and_then(Value::as_array).into_iter().flatten() {
        output::note(format_args!("  {}", text::plain(candidate.as_str().unwrap_or_default())));
    }
}

fn print_blind_spells(result: &Fields, names: &Fields) {
    let print = |heading: &str, list: &Value| {
        let mut items = Vec::new();
        for item in list.as_array().into_iter().flatten() {
            items.push(match (item[0].as_str(), item[1].as_str()) {
                (Some(from), Some(to)) => format!("{from} to {to}"),
                _ => item.as_str().unwrap_or_default().to_owned(),
            });
        }
        output::note(text::plain(&format!("{heading}: {}", items.join(", "))));
    };
    if let Some(spells) = result.get("not_watched") {
        print("Not watched", spells);
    }
    match result.get("not_always_watched") {
        Some(Value::Object(devices)) => {
            for (id, spells) in devices {
                let name = names.get(id).and_then(Value::as_str).unwrap_or(id);
                print(&format!("{name} was not watched"), spells);
            }
        }
        Some(ids) => print("Not always watched", ids),
        None => {}
    }
}

/// Returns the name of the device that a row is about. A result about a single device does not repeat its id.
fn device_name(row: &Fields, names: &Fields) -> String {
    let id = row.get("device").and_then(Value::as_str).or(names.keys().next().map(String::as_str));
    cell(names, id.unwrap_or_default())
}

fn number_row(curve: &Fields, names: &Fields) -> [String; 9] {
    let figure = |key| cell(curve, if curve.contains_key("value") { "value" } else { key });
    let [reading, unit, min_at, max_at] = ["reading", "unit", "min_at", "max_at"].map(|key| cell(curve, key));
    let recorded = match curve.get("recorded_only").map(|span| [0, 1].map(|end| span[end].as_str())) {
        Some([Some(from), Some(to)]) => format!("{from} to {to}"),
        _ => "start to end".to_owned(),
    };
    [device_name(curve, names), reading, figure("min"), figure("mean"), figure("max"), unit, min_at, max_at, recorded]
}

fn entry_row(entry: &Fields, names: &Fields) -> [String; 4] {
    let mut words = Vec::new();
    if entry.contains_key("reading") {
        words.push(format!("{}: {}", cell(entry, "reading"), cell(entry, "value")));
    }
    for (key, before, after) in [
        ("control", "control ", ""),
        ("event", "event ", ""),
        ("run", "run ", ""),
        ("args", "", ""),
        ("data", "", ""),
        ("outcome", "(", ")"),
        ("changed_sometime_after", "(changed sometime after ", ")"),
        ("earlier_not_kept", "(", " earlier ones were not kept)"),
    ] {
        if entry.contains_key(key) {
            words.push(format!("{before}{}{after}", cell(entry, key)));
        }
    }
    if entry.contains_key("first_seen") {
        words.push("(first seen)".into());
    }
    [cell(entry, "time"), device_name(entry, names), words.join(" "), cause(entry)]
}

fn cause(entry: &Fields) -> String {
    if !entry.contains_key("by") {
        return "reported by the device".to_owned();
    }
    let mut cause = cell(entry, "by");
    // These two are quoted, since a client chose them.
    if let Some(name) = entry.get("calls_itself") {
        cause = format!("{cause} that calls itself {name}");
    }
    if let Some(rule) = entry.get("rule") {
        cause = format!("the rule {rule} of {cause}");
    }
    if entry.contains_key("may_have_been_so_already") {
        cause.push_str(", unless it was so already");
    }
    cause
}
