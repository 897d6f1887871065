//! `http`: one gateway for many clients.

use std::{
    error::Error,
    io::Write,
    path::{Path, PathBuf},
    process::ExitCode,
};

use bmahs_device::stop_signal;
use bmahs_gateway::{config::Setting, rules::Role};

use super::{CommandEnv, Exit, logging::LogWriter};
use crate::{
    config::{
        FrontConfig,
        http::{EndpointPath, HostName, PublicUrl},
    },
    front::{
        certificate,
        http::{Front, Ready},
        socket::SocketConfig,
    },
};

#[derive(clap::Args)]
pub struct Http {
    /// Let other machines in, with a token, over HTTPS with a certificate of its own
    #[arg(long)]
    lan: bool,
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
    pub async fn run(self, env: CommandEnv) -> Exit {
        let on_ready = |Ready { mcp, console, .. }| {
            let lines = format!("Serving MCP at {mcp}\nSign in to the console, once, at {console}\n");
            let _ = LogWriter.write_all(lines.as_bytes());
        };
        self.serve(env, on_ready).await
    }

    /// Serves until a signal comes. `on_ready` is told the URLs once they work.
    pub async fn serve(self, mut env: CommandEnv, on_ready: impl FnOnce(Ready)) -> Exit {
        let tokens_dir = env.real_state_dir()?;
        let is_on_lan = self.lan;
        if is_on_lan && env.front.http_host == FrontConfig::default().http_host {
            // An IPv6 address may be reachable from the whole internet, so those are left out.
            env.front.http_host = "0.0.0.0".into();
        }
        self.override_settings(&mut env.front);
        if is_on_lan {
            secure_for_lan(&mut env.front, &tokens_dir)?;
        }
        let stop = stop_signal()?;
        let front = Front::bind(&env.front, &env.config, &tokens_dir).await?;
        let tools = env.tools.clone();
        // No command may take a demo for the real gateway.
        let socket = if env.demo {
            None
        } else {
            Some(SocketConfig { state_dir: env.config.state()?, settings: env.summary() })
        };
        #[cfg(feature = "ble")]
        {
            env.ble.live.proxy_user = crate::config::proxies::ProxyUser::Lasting;
        }
        let gateway = env.start(Role::Lasting)?;
        gateway.spawn(bmahs_gateway::look::poll_configured(gateway.clone()));
        front.serve(&gateway, tools, socket, on_ready, stop).await;
        gateway.stop().await;
        Ok(ExitCode::SUCCESS)
    }

    /// Replaces each setting for which a flag was given.
    fn override_settings(self, config: &mut FrontConfig) {
        if let Some(host) = self.host {
            config.http_host = host;
        }
        if let Some(port) = self.port {
            config.http_port = port;
        }
        if let Some(path) = self.path {
            config.http_path = path;
        }
        if !self.allow_host.is_empty() {
            config.http_allow_hosts = self.allow_host;
        }
        if self.tls_cert.is_some() {
            config.http_tls_cert = self.tls_cert;
        }
        if self.tls_key.is_some() {
            config.http_tls_key = self.tls_key;
        }
        if self.oauth.is_some() {
            config.http_oauth = self.oauth;
        }
    }
}

/// Requires a token, and serves the gateway's own certificate unless the operator has given another.
pub fn secure_for_lan(config: &mut FrontConfig, state_dir: &Path) -> Result<(), Box<dyn Error>> {
    config.http_require_token = true;
    if config.http_tls_cert.is_none() && config.http_tls_key.is_none() {
        let file = certificate::ensure_own(state_dir)?;
        config.http_tls_cert = Some(file.clone());
        config.http_tls_key = Some(file);
    }
    Ok(())
}
