//! `simulate`: the demo house as real devices on the LAN.

use std::process::ExitCode;

use bmahs_demo::House;
use bmahs_device::{Publisher, stop_signal};
use bmahs_protocol::Dialect;

use super::{CommandEnv, Exit, output};

#[derive(clap::Args)]
pub struct Simulate {
    /// Speak this dialect: legacy, 1.0, 1.1 or 1.2 [default: each device its own]
    #[arg(long, visible_alias = "dialect", value_name = "DIALECT")]
    protocol: Option<Dialect>,
    /// The first of the devices' consecutive ports [default: free ones]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..65_000))]
    port: Option<u16>,
}

impl Simulate {
    pub async fn run(self, env: CommandEnv) -> Exit {
        let stop = stop_signal()?;
        let publisher = Publisher::start(env.config.reach()).await?;
        for (host, offset) in House::hosts(self.protocol).into_iter().zip(0..) {
            let port = self.port.map_or(0, |first| first + offset);
            let published = publisher.publish(host.clone(), port);
            let (address, _) = published.map_err(|error| format!("cannot listen on port {port}: {error}"))?;
            output::line(format_args!("{} {address}", host.hello().id()));
        }
        stop.await;
        publisher.stop().await;
        Ok(ExitCode::SUCCESS)
    }
}
