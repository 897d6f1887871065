//! `http`: one gateway for many clients.

use std::{io::Write, path::PathBuf, process::ExitCode};

use bmahs_device::stop_signal;

use super::{Exit, Setup, logging::Log};
use crate::{
    config::{
        Setting,
        http::{EndpointPath, HostName, PublicUrl},
    },
    front::http::{Front, Ready},
};

#[derive(clap::Args)]
pub struct Http {
    /// The address to listen on. Any but loopback needs a token [default: 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// 0 takes a free one [default: 9530]
    #[arg(long)]
    port: Option<u16>,
    /// The path of the MCP endpoint [default: /mcp]
    #[arg(long, value_parser = EndpointPath::from_text)]
    path: Option<EndpointPath>,
    /// A name to answer to besides this machine's own, such as a proxy's
    #[arg(long, value_name = "NAME", value_parser = HostName::from_text)]
    allow_host: Vec<HostName>,
    /// Serve HTTPS with this PEM certificate chain
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Let hosted clients sign in with OAuth, reaching the gateway at this https://HOST
    #[arg(long, value_name = "URL", value_parser = PublicUrl::from_text)]
    oauth: Option<PublicUrl>,
}

impl Http {
    pub async fn run(self, setup: Setup) -> Exit {
        let ready = |Ready { mcp, console, .. }| {
            let _ =
                Log.write_all(format!("Serving MCP at {mcp}\nSign in to the console, once, at {console}\n").as_bytes());
        };
        self.serve(setup, ready).await
    }

    pub async fn serve(self, mut setup: Setup, ready: impl FnOnce(Ready)) -> Exit {
        let config = &mut setup.front;
        config.http_host = self.host.unwrap_or(config.http_host.clone());
        config.http_port = self.port.unwrap_or(config.http_port);
        config.http_path = self.path.unwrap_or(config.http_path.clone());
        config.http_tls_cert = self.tls_cert.or(config.http_tls_cert.take());
        config.http_tls_key = self.tls_key.or(config.http_tls_key.take());
        config.http_oauth = self.oauth.or(config.http_oauth.take());
        if !self.allow_host.is_empty() {
            config.http_allow_hosts = self.allow_host;
        }

        let tokens = setup.config.real_state.clone().map_or_else(|| setup.config.state(), Ok)?;
        let (stop, front) = (stop_signal()?, Front::bind(config, &setup.config, &tokens).await?);
        let tools = setup.tools.clone();
        let gateway = setup.start()?;
        front.serve(&gateway, tools, ready, stop).await;
        gateway.stop().await;
        Ok(ExitCode::SUCCESS)
    }
}
