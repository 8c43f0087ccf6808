//! The HTTP server: metrics, health and a landing page. It changes nothing.
//!
//! A full server never turns a newcomer away, because the newcomer may be Prometheus. It closes an
//! older connection instead.

mod connection;
mod crowd;
mod pages;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;

use super::web_config::{RateLimit, WebConfig};
use crate::model::Uid;
use crowd::ConnectionTable;

/// A failed accept leaves the listener readable, so trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The two ends of a TCP connection.
#[derive(Clone, Copy)]
pub struct Endpoints {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

/// What the pages say.
pub trait Site: Send + Sync + 'static {
    /// The owner of the client's socket, if that is on this node.
    fn local_user(&self, connection: Endpoints) -> Option<Uid>;
    /// The user whose view of the node a client without a password or certificate gets.
    fn viewer(&self, connection: Endpoints) -> Uid;
    /// In Prometheus's text format.
    fn metrics(&self, viewer: Uid) -> Vec<u8>;
    fn is_ready(&self) -> bool;
    fn is_healthy(&self) -> bool;
}

/// What connections share.
struct Server {
    site: Arc<dyn Site>,
    web_config: WebConfig,
    crowd: ConnectionTable,
    /// Held while encoding the metrics. Waiters are served in order.
    encoder: tokio::sync::Mutex<()>,
    warnings: RateLimit,
}

impl Server {
    /// Logs a trouble that clients can cause as often as they like.
    fn warn(&self, message: &str) {
        if self.warnings.allows(Instant::now()) {
            tracing::warn!("{}", crate::text::printable(message));
        }
    }
}

/// Serves until the runtime ends.
pub async fn serve(listener: TcpListener, web_config: WebConfig, site: Arc<dyn Site>) {
    let warnings = RateLimit::new(Duration::from_secs(60), 5);
    let server =
        Arc::new(Server { site, web_config, crowd: ConnectionTable::default(), encoder: Default::default(), warnings });
    loop {
        match listener.accept().await {
            Ok((stream, client)) => {
                let Ok(local) = stream.local_addr() else { continue };
                let endpoints = Endpoints { client, server: local };
                server.crowd.admit(endpoints, server.site.local_user(endpoints), |client| {
                    connection::serve(stream, client, server.clone())
                });
                // Lets the newcomer speak before others can push it out, and the one it pushed out close.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                server.warn(&format!("cannot accept an HTTP connection: {error}"));
                server.crowd.close_idle();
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

    /// More than half of what answers may take.
    const PAGE_BYTES: usize = 12 << 20;

    struct Ailing;

    impl Site for Ailing {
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

    /// For each path, a connection that has read the status of its answer and no more.
    async fn begin_requests<const N: usize>(paths: [&str; N]) -> [(TcpStream, String); N] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(listener, WebConfig::follow(None).unwrap(), Arc::new(Ailing)));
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
    async fn an_ailing_agent_fails_its_probes_and_still_serves_metrics() {
        let answers = begin_requests(["/-/healthy", "/-/ready", "/metrics"]).await;
        assert_eq!(answers.map(|(_, status)| status), ["503", "503", "200"]);
    }

    #[tokio::test]
    async fn an_unread_answer_gives_up_its_memory_to_a_newer_one() {
        let mut whole = Vec::new();
        for (mut stream, _) in begin_requests(["/metrics"; 2]).await {
            whole.push(stream.read_to_end(&mut Vec::new()).await.is_ok_and(|length| length > PAGE_BYTES));
        }
        assert_eq!(whole, [false, true]);
    }
}
