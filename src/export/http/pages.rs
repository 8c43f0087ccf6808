//! Routes a request and builds its response.

use std::io::{self, Write};
use std::time::Instant;

use flate2::Compression;
use flate2::write::GzEncoder;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, StatusCode};

use super::connection_table::Client;
use super::{Server, TelemetryPath};
use crate::export::visibility::ROOT;
use crate::export::web_config::Settings;

type Response = hyper::Response<Full<Bytes>>;

const TEXT: &str = "text/plain; charset=utf-8";
const HTML: &str = "text/html; charset=utf-8";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) const HEALTHY: &str = "/-/healthy";
pub(super) const READY: &str = "/-/ready";

pub(super) async fn respond(request: &Parts, client: &Client, server: &Server) -> Response {
    let settings = server.web_config.current();
    let mut response = match refusal(request, client, server, &settings).await {
        Some(refusal) => refusal,
        None => page(request, client, server, &settings).await,
    };
    response.headers_mut().extend(settings.headers.clone());
    tracing::debug!(
        "{} {} from {}: {}",
        request.method,
        request.uri.path(),
        client.endpoints.client,
        response.status()
    );
    response
}

/// The error response, if the password, the rate limit or the method rules the request out.
async fn refusal(request: &Parts, client: &Client, server: &Server, settings: &Settings) -> Option<Response> {
    let login = request.headers.get(header::AUTHORIZATION);
    if !server.web_config.passwords().admit(&settings.users, login, &client.login_turn).await {
        if login.is_some() {
            server.log_warning(&format!("{} gave a wrong user or password", client.address));
        }
        let response = text(StatusCode::UNAUTHORIZED, "This page needs a user and password.\n");
        return Some(with_header(response, header::WWW_AUTHENTICATE, "Basic realm=\"shmwarden\", charset=\"UTF-8\""));
    }
    if settings.rate_limit.as_ref().is_some_and(|limit| !limit.allows(Instant::now())) {
        return Some(text(StatusCode::TOO_MANY_REQUESTS, "Too many requests: the web config sets a rate_limit.\n"));
    }
    if ![Method::GET, Method::HEAD].contains(&request.method) {
        return Some(with_header(
            text(StatusCode::METHOD_NOT_ALLOWED, "Use GET or HEAD.\n"),
            header::ALLOW,
            "GET, HEAD",
        ));
    }
    None
}

/// For HEAD, hyper leaves the body out.
async fn page(request: &Parts, client: &Client, server: &Server, settings: &Settings) -> Response {
    match request.uri.path() {
        HEALTHY if server.backend.is_healthy() => text(StatusCode::OK, "Healthy.\n"),
        HEALTHY => text(StatusCode::SERVICE_UNAVAILABLE, "Not healthy: the scans have stopped.\n"),
        READY if server.backend.is_ready() => text(StatusCode::OK, "Ready.\n"),
        READY => text(StatusCode::SERVICE_UNAVAILABLE, "Not ready: the first scan has not finished.\n"),
        path if server.telemetry_path.matches(path) => {
            metrics(accepts_gzip(&request.headers), client, server, settings).await
        }
        "/" => content(HTML, landing_page(&server.telemetry_path).into()),
        _ => text(
            StatusCode::NOT_FOUND,
            format!("There is no such page. The metrics are at {}.\n", server.telemetry_path),
        ),
    }
}

/// The links are relative, so that they work behind a proxy.
fn landing_page(telemetry_path: &TelemetryPath) -> String {
    format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<title>shmwarden</title>\n<h1>shmwarden {}</h1>\n<p>{}.</p>\n<ul>\n\
         <li><a href=\"{}\">Metrics</a></li>\n\
         <li><a href=\"-/healthy\">Health</a></li>\n\
         <li><a href=\"-/ready\">Readiness</a></li>\n\
         </ul>\n</html>\n",
        env!("CARGO_PKG_VERSION"),
        env!("CARGO_PKG_DESCRIPTION"),
        telemetry_path.relative_to_root(),
    )
}

async fn metrics(compress: bool, client: &Client, server: &Server, settings: &Settings) -> Response {
    // Encode once per turn of the event loop, so that a flood of scrapes does not block other tasks.
    let _encoder = server.encoder.lock().await;
    tokio::task::yield_now().await;
    // An authenticated client sees all users' metrics, as it would if it connected from another machine.
    let viewer = if settings.authenticates_clients() { ROOT } else { server.backend.viewer(client.endpoints) };
    let plain = server.backend.metrics(viewer);
    let page = |bytes| {
        with_header(content(METRICS, server.connections.track_unsent(client, bytes)), header::VARY, "Accept-Encoding")
    };
    match compress.then(|| gzip(&plain)) {
        Some(Ok(compressed)) => with_header(page(compressed), header::CONTENT_ENCODING, "gzip"),
        _ => page(plain),
    }
}

fn gzip(plain: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain)?;
    encoder.finish()
}

fn accepts_gzip(headers: &HeaderMap) -> bool {
    let lines = headers.get_all(header::ACCEPT_ENCODING).iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).any(|offer| {
        let (coding, weight) = offer.split_once(';').unwrap_or((offer, ""));
        let refused = weight.split_once('=').is_some_and(|(_, weight)| weight.trim().parse() == Ok(0.0));
        coding.trim().eq_ignore_ascii_case("gzip") && !refused
    })
}

fn content(kind: &'static str, body: Bytes) -> Response {
    with_header(Response::new(Full::new(body)), header::CONTENT_TYPE, kind)
}

fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    let mut response = content(TEXT, body.into());
    *response.status_mut() = status;
    response
}

fn with_header(mut response: Response, name: HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gzip_is_used_only_when_offered() {
        let accepts =
            |line| accepts_gzip(&HeaderMap::from_iter([(header::ACCEPT_ENCODING, HeaderValue::from_static(line))]));
        assert_eq!(["gzip", "br, GZip", "zstd;q=1, gzip ; q=0.5"].map(accepts), [true; 3]);
        assert_eq!(["", "identity", "gzip;q=0", "br, gzip; Q=0.000", "gzipped"].map(accepts), [false; 5]);
    }
}
