//! Accepting connections, with TLS or without.

use std::{error::Error, io, net::SocketAddr, path::Path, sync::Arc, time::Duration};

use axum::{Router, extract::ConnectInfo};
use hyper::{
    Request,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream, lookup_host},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::config::FrontConfig;

/// Further connections wait to be accepted.
const MAX_CONNECTIONS: usize = 4096;
/// A connection gets this long to send its first byte, and as long again for its TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// This is longer than clients keep an unused connection. Closing one just as it is used would leave a call in doubt.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A laptop whose lid is shut acknowledges no keep-alive of its streams. Linux would try for 15 minutes, and its
/// leases would last as long.
#[cfg(target_os = "linux")]
const UNACKNOWLEDGED_TIMEOUT_MS: u32 = 30_000;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
const FLUSH_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    connections: TaskTracker,
    closing: CancellationToken,
}

pub(super) async fn resolve(config: &FrontConfig) -> Result<Vec<SocketAddr>, String> {
    let host = config.http_host.trim_matches(['[', ']']);
    let found = lookup_host((host, config.http_port)).await;
    let mut addresses: Vec<_> = found.map_err(|error| format!("cannot listen on {host:?}: {error}"))?.collect();
    // `localhost` has both kinds, and more clients try IPv4.
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}

impl Listener {
    pub async fn bind(addresses: &[SocketAddr], config: &FrontConfig) -> Result<Self, Box<dyn Error>> {
        let tls = tls_of(config)?;
        let address = addresses.first().ok_or("the host to listen on has no address")?;
        let socket =
            TcpListener::bind(address).await.map_err(|error| format!("cannot listen on {address}: {error}"))?;
        if tls.is_none() && !address.ip().is_loopback() {
            tracing::warn!("without --lan or --tls-cert, tokens cross the network unencrypted");
        }
        Ok(Self { socket, tls, connections: TaskTracker::new(), closing: CancellationToken::new() })
    }

    pub fn origin(&self) -> io::Result<String> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        Ok(format!("{scheme}://{}", self.socket.local_addr()?))
    }

    /// Accepts connections and serves them. It never finishes.
    pub async fn serve(&self, routes: Router) {
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        // This makes each route's service once, and not for every request.
        let routes = routes.with_state(());
        while let Ok(permit) = slots.clone().acquire_owned().await {
            let Ok((stream, peer)) = self.socket.accept().await else {
                // Most likely the process is out of descriptors.
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            // Without this, an event waits 40 ms for the acknowledgement of its headers.
            let _ = stream.set_nodelay(true);
            #[cfg(target_os = "linux")]
            let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, UNACKNOWLEDGED_TIMEOUT_MS);
            let tls = self.tls.clone();
            let routes = routes.clone();
            let closing = self.closing.clone();
            self.connections.spawn(async move {
                serve_connection(stream, peer, tls, routes, closing).await;
                drop(permit);
            });
        }
    }

    /// Takes no more connections or requests. The future gives the replies under way a moment to leave.
    pub fn close(self) -> impl Future<Output = ()> {
        self.closing.cancel();
        let connections = self.connections;
        connections.close();
        async move {
            let _ = timeout(FLUSH_TIMEOUT, connections.wait()).await;
        }
    }
}

async fn serve_connection(
    stream: TcpStream,
    peer: SocketAddr,
    tls: Option<TlsAcceptor>,
    routes: Router,
    closing: CancellationToken,
) {
    let Ok(Ok(_)) = timeout(HANDSHAKE_TIMEOUT, stream.peek(&mut [0])).await else { return };
    match tls {
        Some(tls) => {
            let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await else { return };
            serve_http(stream, peer, routes, closing).await;
        }
        None => serve_http(stream, peer, routes, closing).await,
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    peer: SocketAddr,
    routes: Router,
    closing: CancellationToken,
) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: Request<_>| {
        request.extensions_mut().insert(ConnectInfo(peer));
        routes.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(64 << 10);
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
    let has_ended = closing.run_until_cancelled(connection.as_mut()).await.is_some();
    if !has_ended {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

/// Loads the certificate that the settings name, if any.
pub fn tls_of(config: &FrontConfig) -> Result<Option<TlsAcceptor>, Box<dyn Error>> {
    match (&config.http_tls_cert, &config.http_tls_key) {
        (Some(cert), Some(key)) => Ok(Some(tls_acceptor(cert, key)?)),
        (None, None) => Ok(None),
        _ => Err("TLS needs both --tls-cert and --tls-key".into()),
    }
}

fn tls_acceptor(cert: &Path, key: &Path) -> Result<TlsAcceptor, Box<dyn Error>> {
    let chain = CertificateDer::pem_file_iter(cert).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.map_err(|error| format!("{}: cannot read a PEM certificate: {error}", cert.display()))?;
    let secret = PrivateKeyDer::from_pem_file(key);
    let secret = secret.map_err(|error| format!("{}: cannot read a PEM private key: {error}", key.display()))?;
    let tls = ServerConfig::builder_with_provider(super::crypto().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, secret)
        .map_err(|error| format!("{} and {} are no certificate and its key: {error}", cert.display(), key.display()))?;
    Ok(TlsAcceptor::from(Arc::new(tls)))
}
