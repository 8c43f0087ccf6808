//! Serves one connection, from its handshake to its close, within limits on time and size.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::connection_table::Client;
use super::{Server, pages};
use crate::export::web_config::{NOT_SERVING, WebConfig};

/// The time for the handshake and the first complete request. It equals Prometheus's default scrape timeout.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// The time from one request to the next. A Prometheus that scrapes once a minute keeps its connection.
const NEXT_REQUEST_TIMEOUT: Duration = Duration::from_secs(90);

/// For the request line and the headers together.
const MAX_HEAD_BYTES: usize = 16 << 10;

/// The kernel doubles this value. By default it would buffer up to 4 MiB for each client that does not read, and
/// charge that to the agent's cgroup.
const SEND_BUFFER_BYTES: usize = 64 << 10;

/// Closing a socket with unread input resets the connection, which can discard the last response in transit. So up
/// to this much input is read and dropped first.
const LINGER_BYTES: u64 = 64 << 10;
const LINGER_TIMEOUT: Duration = Duration::from_secs(10);

/// The first byte of a TLS handshake.
const TLS_HANDSHAKE_BYTE: u8 = 0x16;

const USE_HTTPS: &[u8] = b"HTTP/1.0 400 Bad Request\r\n\r\nThis port speaks HTTPS.\n";

pub(super) async fn serve(mut stream: TcpStream, client: Arc<Client>, server: Arc<Server>) {
    // Otherwise the end of a response can wait 40 ms for an acknowledgement.
    let _ = stream.set_nodelay(true);
    let _ = setsockopt(&stream, sockopt::SndBuf, &SEND_BUFFER_BYTES);
    discard_on_close(&stream, true);
    tokio::select! {
        biased;
        () = handshake_and_serve(&mut stream, &client, &server) => linger(stream).await,
        () = request_timeout(&client) => {}
    }
}

/// Completes when the client has waited too long to send a request.
async fn request_timeout(client: &Client) {
    let mut requests = client.last_active.subscribe();
    let mut limit = FIRST_REQUEST_TIMEOUT;
    while timeout(limit, requests.changed()).await.is_ok() {
        limit = NEXT_REQUEST_TIMEOUT;
    }
}

async fn handshake_and_serve(stream: &mut TcpStream, client: &Client, server: &Server) {
    let mut first = [0];
    if !stream.peek(&mut first).await.is_ok_and(|length| length > 0) {
        return;
    }
    let mut web_config = server.web_config.clone();
    let tls = web_config.subscribe().tls.as_ref().map(|tls| tls.server.as_ref().ok().map(|tls| tls.config.clone()));
    let Some(tls) = tls else {
        return serve_requests(stream, client, server, web_config).await;
    };
    if first != [TLS_HANDSHAKE_BYTE] {
        let _ = stream.write_all(USE_HTTPS).await;
        return;
    }
    let Some(tls) = tls else {
        return server.log_warning(&format!("closed a connection from {}: {NOT_SERVING}", client.address));
    };
    match TlsAcceptor::from(tls).accept(stream).await {
        Ok(stream) => serve_requests(stream, client, server, web_config).await,
        Err(error) => server.log_warning(&format!("the TLS handshake with {} failed: {error}", client.address)),
    }
}

async fn serve_requests(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    client: &Client,
    server: &Server,
    mut web_config: WebConfig,
) {
    let mut requests = client.last_active.subscribe();
    let service = service_fn(|request: hyper::Request<_>| async move {
        client.last_active.send_replace(Instant::now());
        Ok::<_, Infallible>(pages::respond(&request.into_parts().0, client, server).await)
    });
    let mut http = http1::Builder::new();
    // With `writev`, hyper sends from the buffer that the connection table counts, and makes no copy.
    http.max_buf_size(MAX_HEAD_BYTES).writev(true).half_close(true);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
    // Close after a change to the web config, so that the client's certificate is verified again. The first request
    // is always served, because clients retry only on a connection that has worked.
    let web_config_changed = async {
        let _ = requests.changed().await;
        web_config.changed().await;
    };
    tokio::select! {
        _ = connection.as_mut() => {}
        () = web_config_changed => {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

async fn linger(mut stream: TcpStream) {
    let _ = stream.shutdown().await;
    let (mut input, mut sink) = ((&mut stream).take(LINGER_BYTES), tokio::io::sink());
    if timeout(LINGER_TIMEOUT, tokio::io::copy(&mut input, &mut sink)).await.is_ok() {
        discard_on_close(&stream, false);
    }
}

/// After an ordinary close, the kernel keeps unsent data for minutes. `SO_LINGER` with a timeout of 0 discards it.
fn discard_on_close(stream: &TcpStream, discard: bool) {
    let _ = setsockopt(stream, sockopt::Linger, &libc::linger { l_onoff: discard.into(), l_linger: 0 });
}
