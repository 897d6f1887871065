//! The service on Windows: a task of Task Scheduler.
//!
//! A task cannot set variables or keep a log, it is not started again when its program fails, and it expands every `%`
//! in its command. So it runs a script of ours, which does the first three and holds every path.

use std::path::{Path, PathBuf};

use bmahs_gateway::state;

use super::{
    installation::FOLDER_NAME,
    manager::{Job, Manager, Result, path_text, remove_if_present, run},
};
use crate::shell::powershell_string;

const SCRIPT_NAME: &str = "run.ps1";
/// The tasks of all users share one list.
const TASK_NAME: &str = "('bmahs-mcp-' + $env:USERNAME)";

pub struct ScheduledTask {
    script: PathBuf,
    log_file: String,
    /// This is PowerShell for the processes of the service's own copy of the program.
    processes: String,
}

impl ScheduledTask {
    pub fn new(folder: &Path, program: &Path) -> Result<Self> {
        let program = powershell_string(&path_text(program)?);
        let own_id = std::process::id();
        Ok(Self {
            script: folder.join(SCRIPT_NAME),
            log_file: path_text(folder.join("bmahs-mcp.log"))?,
            processes: format!("@(Get-Process | Where-Object {{ $_.Path -eq {program} -and $_.Id -ne {own_id} }})"),
        })
    }
}

impl Manager for ScheduledTask {
    fn process(&self) -> Result<Option<u32>> {
        let id = powershell(&format!("{} | Select-Object -First 1 -ExpandProperty Id", self.processes))?;
        Ok(id.parse().ok())
    }

    fn start(&self, job: &Job) -> Result<()> {
        state::save(&self.script, script(job, &self.log_file).as_bytes())?;
        // By default a task has a low priority, and is ended after three days or when a laptop is unplugged.
        powershell(&format!(
            "$user = [Security.Principal.WindowsIdentity]::GetCurrent().Name; \
              $flags = '-NoProfile -NonInteractive -WindowStyle Hidden -ExecutionPolicy Bypass -File {SCRIPT_NAME}'; \
              $action = New-ScheduledTaskAction -Execute powershell.exe -Argument $flags \
                -WorkingDirectory '%LOCALAPPDATA%\\{FOLDER_NAME}'; \
              $trigger = New-ScheduledTaskTrigger -AtLogOn -User $user; \
              $settings = New-ScheduledTaskSettingsSet -Priority 5 -ExecutionTimeLimit ([TimeSpan]::Zero) \
                -AllowStartIfOnBatteries -DontStopIfGoingOnBatteries; \
              Register-ScheduledTask -TaskName {TASK_NAME} -Action $action -Trigger $trigger -Settings $settings -Force \
                | Start-ScheduledTask"
        ))?;
        Ok(())
    }

    fn stop(&self) -> Result<()> {
        // Ending the task ends the script alone.
        let processes = &self.processes;
        powershell(&format!(
            "{} | Stop-ScheduledTask; foreach ($process in {processes}) {{ $process.Kill(); $process.WaitForExit() }}",
            task_if_present()
        ))?;
        Ok(())
    }

    fn remove(&self) -> Result<()> {
        powershell(&format!("{} | Unregister-ScheduledTask -Confirm:$false", task_if_present()))?;
        remove_if_present(&self.script)
    }

    fn log(&self) -> String {
        self.log_file.clone()
    }
}

fn task_if_present() -> String {
    format!("Get-ScheduledTask | Where-Object TaskName -eq {TASK_NAME}")
}

/// Runs commands that have no double quote, which would be lost on the way.
fn powershell(commands: &str) -> Result<String> {
    let commands = format!("$ErrorActionPreference = 'Stop'; {commands}");
    run("powershell.exe", &["-NoProfile", "-NonInteractive", "-Command", &commands])
}

fn script(job: &Job, log_file: &str) -> String {
    // Without a byte order mark, Windows PowerShell reads a script in the local code page.
    let mut script =
        String::from("\u{feff}# `bmahs-mcp service install` wrote this file, and replaces it each time.\n");
    for (name, value) in &job.variables {
        let name = powershell_string(name);
        script += &format!("[Environment]::SetEnvironmentVariable({name}, {})\n", powershell_string(value));
    }
    let words: Vec<_> = [&job.program].into_iter().chain(&job.args).map(|word| powershell_string(word)).collect();
    let command = words.join(" ");
    let log_file = powershell_string(log_file);
    script += &format!(
        r#"while ($true) {{
    & {command} 2>&1 | ForEach-Object {{ "$_" }} | Out-File -LiteralPath {log_file} -Encoding utf8
    Start-Sleep -Seconds 1
}}
"#
    );
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_and_values_stay_text() {
        let text = script(&Job::awkward(), "it's.log");
        assert!(text.contains(r#"& '/o''n "$HOME" 5%h \n <&>/bmahs-mcp' 'service' 'run' 2>&1"#), "{text}");
        assert!(text.contains(r#"SetEnvironmentVariable('BMAHS_CONFIG', '/o''n "$HOME" 5%h \n <&>')"#));
        assert!(text.contains("-LiteralPath 'it''s.log'"));
    }
}
