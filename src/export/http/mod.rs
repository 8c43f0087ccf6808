//! The HTTP server: metrics, health checks and a landing page. No request changes anything.
//!
//! A full server never refuses a new connection, which may come from Prometheus. It closes an older one instead.

mod connection;
mod connection_table;
mod pages;
mod telemetry_path;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;

use super::web_config::{RateLimit, WebConfig};
use crate::model::Uid;
use connection_table::ConnectionTable;
pub use telemetry_path::TelemetryPath;

/// A failed accept leaves the listener readable, so trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The two ends of a TCP connection.
#[derive(Clone, Copy)]
pub struct Endpoints {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

/// The agent, as the server sees it.
pub trait Backend: Send + Sync + 'static {
    /// The owner of the client's socket, if the socket is on this node.
    fn local_user(&self, connection: Endpoints) -> Option<Uid>;
    /// The uid whose view of the node an unauthenticated client gets.
    fn viewer(&self, connection: Endpoints) -> Uid;
    /// In Prometheus's text format.
    fn metrics(&self, viewer: Uid) -> Vec<u8>;
    fn is_ready(&self) -> bool;
    fn is_healthy(&self) -> bool;
}

/// The state that all listeners and connections share.
struct Server {
    backend: Arc<dyn Backend>,
    web_config: WebConfig,
    telemetry_path: TelemetryPath,
    connections: ConnectionTable,
    /// Held while encoding the metrics. Waiters are served in order.
    encoder: tokio::sync::Mutex<()>,
    warnings: RateLimit,
}

impl Server {
    /// Logs at a limited rate, since clients can cause these warnings as often as they like.
    fn log_warning(&self, message: &str) {
        if self.warnings.allows(Instant::now()) {
            tracing::warn!("{message}");
        }
    }
}

/// Starts a task for each listener. They serve until the runtime ends.
pub fn spawn(
    listeners: Vec<TcpListener>,
    telemetry_path: TelemetryPath,
    web_config: WebConfig,
    backend: Arc<dyn Backend>,
) {
    let warnings = RateLimit::new(Duration::from_secs(60), 5);
    let server = Arc::new(Server {
        backend,
        web_config,
        telemetry_path,
        connections: ConnectionTable::default(),
        encoder: Default::default(),
        warnings,
    });
    for listener in listeners {
        tokio::spawn(accept(listener, server.clone()));
    }
}

async fn accept(listener: TcpListener, server: Arc<Server>) {
    loop {
        match listener.accept().await {
            Ok((stream, client)) => {
                let Ok(local) = stream.local_addr() else { continue };
                let endpoints = Endpoints { client, server: local };
                server.connections.admit(endpoints, server.backend.local_user(endpoints), |client| {
                    connection::serve(stream, client, server.clone())
                });
                // Let the new connection send its request before later ones can replace it, and let a replaced one
                // close.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                server.log_warning(&format!("cannot accept an HTTP connection: {error}"));
                server.connections.close_idle();
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;

    /// More than half of the memory for unsent responses.
    const PAGE_BYTES: usize = 12 << 20;

    struct UnhealthyAgent;

    impl Backend for UnhealthyAgent {
        fn local_user(&self, _: Endpoints) -> Option<Uid> {
            None
        }
        fn viewer(&self, _: Endpoints) -> Uid {
            0
        }
        fn metrics(&self, _: Uid) -> Vec<u8> {
            vec![b'#'; PAGE_BYTES]
        }
        fn is_ready(&self) -> bool {
            false
        }
        fn is_healthy(&self) -> bool {
            false
        }
    }

    /// For each path, a connection that has read the status of its response and nothing more.
    async fn begin_requests<const N: usize>(paths: [&str; N]) -> [(TcpStream, String); N] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        spawn(vec![listener], TelemetryPath::default(), WebConfig::load(None).unwrap().0, Arc::new(UnhealthyAgent));
        let mut begun = Vec::new();
        for path in paths {
            let (mut stream, mut line) = (TcpStream::connect(address).await.unwrap(), [0; 12]);
            stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
            stream.read_exact(&mut line).await.unwrap();
            begun.push((stream, String::from_utf8_lossy(&line[9..]).into_owned()));
        }
        begun.try_into().unwrap()
    }

    #[tokio::test]
    async fn an_unhealthy_agent_fails_its_health_checks_and_still_serves_metrics() {
        let answers = begin_requests(["/-/healthy", "/-/ready", "/metrics"]).await;
        assert_eq!(answers.map(|(_, status)| status), ["503", "503", "200"]);
    }

    #[tokio::test]
    async fn an_unread_response_is_dropped_to_make_room_for_a_newer_one() {
        let mut is_complete = Vec::new();
        for (mut stream, _) in begin_requests(["/metrics"; 2]).await {
            is_complete.push(stream.read_to_end(&mut Vec::new()).await.is_ok_and(|length| length > PAGE_BYTES));
        }
        assert_eq!(is_complete, [false, true]);
    }
}
