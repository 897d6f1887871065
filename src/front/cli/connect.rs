//! `connect`: standard input and output in front of a shared gateway.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use bmahs_device::{random_hex, stop_signal};
use bmahs_gateway::config::Setting;
use bmahs_protocol::DeviceId;

use super::{CommandEnv, Exit};
use crate::config::Secret;
use crate::front::{
    connect,
    remote::{GatewayUrl, HttpRemote},
    stdio,
};

#[derive(clap::Args)]
pub struct Connect {
    /// The gateway, such as http://127.0.0.1:9530/mcp
    #[arg(value_parser = GatewayUrl::from_text)]
    url: GatewayUrl,
    /// What devices and the audit trail call this client
    #[arg(long, default_value = "connect", value_name = "NAME")]
    client: String,
    /// Send the token that this file holds
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl Connect {
    pub async fn run(self, mut env: CommandEnv) -> Exit {
        if let Some(file) = &self.token_file {
            env.front.gateway_token = Some(read_token(file).map_err(|why| format!("{}: {why}", file.display()))?);
        }
        // Some clients start a server twice, and the one that exits must not end the other's leases.
        let owner = format!("{:.40}-{}", &*DeviceId::from_name(&self.client), random_hex::<4>());
        let stop = stop_signal()?;
        let remote = HttpRemote::new(self.url, &env.front, &owner)?;
        connect::serve(Arc::new(remote), stdio::standard(), stop).await;
        Ok(ExitCode::SUCCESS)
    }
}

fn read_token(file: &Path) -> Result<Secret, String> {
    let text = std::fs::read_to_string(file).map_err(|error| error.to_string())?;
    Secret::from_text(text.trim_start_matches('\u{feff}'))
}
