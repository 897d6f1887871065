//! Finds out, in a child process, whether macOS lets this program use Bluetooth.

use std::{ffi::OsString, process::Stdio};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};

/// The child runs once. It outlasts a caller that gives up, since the user may still be reading the system's question.
pub struct PermissionProbe(Shared<BoxFuture<'static, bool>>);

impl PermissionProbe {
    pub fn new(command: Vec<OsString>) -> Self {
        let run = async move {
            let [program, arguments @ ..] = &command[..] else { return true };
            let mut child = tokio::process::Command::new(program);
            child.args(arguments).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
            child.status().await.is_ok_and(|status| status.success())
        };
        Self(run.boxed().shared())
    }

    /// Returns true if the system let the child live.
    pub async fn has_permission(&self) -> bool {
        self.0.clone().await
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use crate::radio::{Radio, btle::System};

    fn shell(script: &str) -> Vec<OsString> {
        ["sh", "-c", script].map(OsString::from).into()
    }

    #[tokio::test]
    async fn a_probe_that_dies_keeps_this_process_away_from_bluetooth() {
        let radio = System::new(None).probing_with(shell("kill -KILL $$"));
        let error = radio.start_scan().await.unwrap_err();
        assert!(error.to_string().contains("no Bluetooth permission"), "{error}");
    }

    #[tokio::test]
    async fn the_question_stays_open_when_a_caller_gives_up() {
        let folder = tempfile::tempdir().unwrap();
        let script = "echo asked >>log; until [ -e answer ]; do sleep 0.01; done";
        let probe = PermissionProbe::new(shell(&format!("cd '{}'; {script}", folder.path().display())));
        assert_eq!(probe.has_permission().now_or_never(), None);
        while !folder.path().join("log").exists() {
            tokio::task::yield_now().await;
        }
        std::fs::write(folder.path().join("answer"), "").unwrap();
        assert!(probe.has_permission().await);
        assert_eq!(std::fs::read_to_string(folder.path().join("log")).unwrap(), "asked\n");
    }
}
