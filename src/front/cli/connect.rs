//! `connect`: standard input and output in front of a shared gateway.

use std::process::ExitCode;

use bmahs_device::{random_hex, stop_signal};
use bmahs_gateway::config::Setting;
use bmahs_protocol::DeviceId;

use super::{CommandEnv, Exit};
use crate::front::{
    connect,
    remote::{GatewayUrl, Remote},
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
}

impl Connect {
    pub async fn run(self, env: CommandEnv) -> Exit {
        // Some clients start a server twice, and the one that exits must not end the other's leases.
        let owner = format!("{:.40}-{}", &*DeviceId::from_name(&self.client), random_hex::<4>());
        let stop = stop_signal()?;
        let remote = Remote::new(self.url, &env.front, &owner)?;
        connect::serve(remote, stdio::standard(), stop).await;
        Ok(ExitCode::SUCCESS)
    }
}
