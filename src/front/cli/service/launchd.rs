//! The service on macOS: an agent of launchd.

use std::{
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use bmahs_gateway::state;
use html_escape::encode_text;

use super::manager::{Job, Manager, Result, path_text, remove_if_present, run};

/// This is also the identifier in `Info.plist`, to which macOS ties its permissions.
const LABEL: &str = "local.bmahs-mcp";
/// launchd kills a job that has not ended 20 s after it was asked to.
const STOP_TIMEOUT: Duration = Duration::from_secs(25);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Launchd {
    domain: String,
    target: String,
    property_list: PathBuf,
    log_file: String,
}

impl Launchd {
    pub fn new(home: &Path) -> Result<Self> {
        let domain = format!("gui/{}", run("id", &["-u"])?);
        Ok(Self {
            target: format!("{domain}/{LABEL}"),
            domain,
            property_list: home.join(format!("Library/LaunchAgents/{LABEL}.plist")),
            log_file: path_text(home.join("Library/Logs/bmahs-mcp.log"))?,
        })
    }

    /// Returns what launchd says of the agent, if it is loaded.
    fn description(&self) -> Option<String> {
        run("launchctl", &["print", &self.target]).ok()
    }
}

impl Manager for Launchd {
    fn process(&self) -> Result<Option<u32>> {
        let Some(description) = self.description() else { return Ok(None) };
        Ok(description.lines().find_map(|line| line.trim().strip_prefix("pid = ")?.parse().ok()))
    }

    fn start(&self, job: &Job) -> Result<()> {
        state::save(&self.property_list, property_list(job, &self.log_file).as_bytes())?;
        run("launchctl", &["enable", &self.target])?;
        run("launchctl", &["bootstrap", &self.domain, &path_text(&self.property_list)?])?;
        Ok(())
    }

    fn stop(&self) -> Result<()> {
        // This fails if the agent is not loaded, and may return before it has gone.
        let _ = run("launchctl", &["bootout", &self.target]);
        let start = Instant::now();
        while self.description().is_some() {
            if start.elapsed() > STOP_TIMEOUT {
                return Err(format!("launchd has not stopped {}", self.target).into());
            }
            thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    fn remove(&self) -> Result<()> {
        remove_if_present(&self.property_list)
    }

    fn log(&self) -> String {
        self.log_file.clone()
    }
}

fn property_list(job: &Job, log_file: &str) -> String {
    let mut arguments = String::new();
    for word in [&job.program].into_iter().chain(&job.args) {
        arguments += &format!("    <string>{}</string>\n", encode_text(word));
    }
    let mut variables = String::new();
    for (name, value) in &job.variables {
        variables += &format!("    <key>{}</key><string>{}</string>\n", encode_text(name), encode_text(value));
    }
    let log_file = encode_text(log_file);
    // launchd slows down the timers and the input of any other type of process. The mask 63 is 077 in octal.
    format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE plist PUBLIC "-//Apple//DTD PLIST 1.0//EN" "http://www.apple.com/DTDs/PropertyList-1.0.dtd">
<plist version="1.0">
<dict>
  <key>Label</key><string>{LABEL}</string>
  <key>ProgramArguments</key>
  <array>
{arguments}  </array>
  <key>EnvironmentVariables</key>
  <dict>
{variables}  </dict>
  <key>RunAtLoad</key><true/>
  <key>KeepAlive</key><true/>
  <key>ProcessType</key><string>Interactive</string>
  <key>Umask</key><integer>63</integer>
  <key>StandardErrorPath</key><string>{log_file}</string>
</dict>
</plist>
"#
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_values_stay_text() {
        let text = property_list(&Job::awkward(), "/a&b.log");
        assert!(text.contains(r#"<string>/o'n "$HOME" 5%h \n &lt;&amp;&gt;/bmahs-mcp</string>"#), "{text}");
        assert!(text.contains(r#"<key>BMAHS_CONFIG</key><string>/o'n "$HOME" 5%h \n &lt;&amp;&gt;</string>"#));
        assert!(text.contains("<string>/a&amp;b.log</string>"));
    }

    #[test]
    fn the_label_is_the_programs_identifier() {
        assert!(include_str!("../../../../packaging/Info.plist").contains(&format!("<string>{LABEL}</string>")));
    }
}
