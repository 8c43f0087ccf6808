//! The HTTP server: metrics, health and a landing page. It changes nothing.
//!
//! A full server never turns a newcomer away, because the newcomer may be Prometheus. It closes an
//! older connection instead.

mod connection;
mod crowd;
mod pages;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;

use super::web_config::{RateLimit, WebConfig};
use crowd::Crowd;

/// A failed accept leaves the listener readable, so trying again at once would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// What the pages say.
pub trait Site: Send + Sync + 'static {
    /// In Prometheus's text format.
    fn metrics(&self) -> Vec<u8>;
    fn is_ready(&self) -> bool;
    fn is_healthy(&self) -> bool;
}

/// What connections share.
struct Server {
    site: Arc<dyn Site>,
    web_config: WebConfig,
    crowd: Crowd,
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
    let server = Arc::new(Server { site, web_config, crowd: Crowd::default(), encoder: Default::default(), warnings });
    loop {
        match listener.accept().await {
            Ok((stream, address)) => {
                server.crowd.admit(address.ip(), |client| connection::serve(stream, client, server.clone()));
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
