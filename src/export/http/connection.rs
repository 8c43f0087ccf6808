//! One connection from its handshake to its close, within limits of time and size.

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

use super::crowd::Client;
use super::{Server, pages};
use crate::export::web_config::WebConfig;

/// Until the first request is whole, handshake included.
const FIRST_REQUEST: Duration = Duration::from_secs(10);

/// From one request to the next, so that a Prometheus that scrapes each minute keeps its connection.
const NEXT_REQUEST: Duration = Duration::from_secs(90);

const MAX_HEAD_BYTES: usize = 16 << 10;

/// The kernel doubles this. Left to itself it takes 4 MiB for each client that does not read, and
/// charges that to the agent's memory cap.
const SEND_BUFFER_BYTES: usize = 64 << 10;

/// Closing with unread input resets the connection, which can destroy the last answer on its way.
/// So this much is read and dropped first.
const LINGER_BYTES: u64 = 64 << 10;
const LINGER: Duration = Duration::from_secs(10);

/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;

const USE_HTTPS: &[u8] = b"HTTP/1.0 400 Bad Request\r\n\r\nThis port speaks HTTPS.\n";

pub(super) async fn serve(mut stream: TcpStream, client: Arc<Client>, server: Arc<Server>) {
    // Otherwise the end of an answer can wait 40 ms for an acknowledgement.
    let _ = stream.set_nodelay(true);
    let _ = setsockopt(&stream, sockopt::SndBuf, &SEND_BUFFER_BYTES);
    discard_on_close(&stream, true);
    tokio::select! {
        biased;
        () = converse(&mut stream, &client, &server) => linger(stream).await,
        () = overdue(&client) => {}
    }
}

async fn overdue(client: &Client) {
    let mut requests = client.active.subscribe();
    let mut limit = FIRST_REQUEST;
    while timeout(limit, requests.changed()).await.is_ok() {
        limit = NEXT_REQUEST;
    }
}

async fn converse(stream: &mut TcpStream, client: &Client, server: &Server) {
    let mut first = [0];
    if !stream.peek(&mut first).await.is_ok_and(|length| length > 0) {
        return;
    }
    let mut web_config = server.web_config.clone();
    let Some(tls) = web_config.subscribe().tls.as_ref().map(|tls| TlsAcceptor::from(tls.server.clone())) else {
        return answer_requests(stream, client, server, web_config).await;
    };
    if first != [HANDSHAKE] {
        let _ = stream.write_all(USE_HTTPS).await;
        return;
    }
    match tls.accept(stream).await {
        Ok(stream) => answer_requests(stream, client, server, web_config).await,
        Err(error) => server.warn(&format!("the TLS handshake with {} failed: {error}", client.address)),
    }
}

async fn answer_requests(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    client: &Client,
    server: &Server,
    mut web_config: WebConfig,
) {
    let mut requests = client.active.subscribe();
    let service = service_fn(|request: hyper::Request<_>| async move {
        client.active.send_replace(Instant::now());
        Ok::<_, Infallible>(pages::answer(&request.into_parts().0, client, server).await)
    });
    let mut http = http1::Builder::new();
    // With `writev`, hyper sends the answer that the crowd counts, and keeps no copy of it.
    http.max_buf_size(MAX_HEAD_BYTES).writev(true).half_close(true);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
    // A client whose certificate is no longer trusted must shake hands again. The first request is
    // spared, because clients retry only on a connection that has worked.
    let outdated = async {
        let _ = requests.changed().await;
        web_config.changed().await;
    };
    tokio::select! {
        _ = connection.as_mut() => {}
        () = outdated => {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

async fn linger(mut stream: TcpStream) {
    let _ = stream.shutdown().await;
    let (mut input, mut sink) = ((&mut stream).take(LINGER_BYTES), tokio::io::sink());
    if timeout(LINGER, tokio::io::copy(&mut input, &mut sink)).await.is_ok() {
        discard_on_close(&stream, false);
    }
}

/// After an ordinary close, the kernel keeps for minutes what a client has not read.
fn discard_on_close(stream: &TcpStream, discard: bool) {
    let _ = setsockopt(stream, sockopt::Linger, &libc::linger { l_onoff: discard.into(), l_linger: 0 });
}
