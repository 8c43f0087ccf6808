//! Validates a web config, and turns it into the settings that the server uses.

use std::collections::BTreeMap;
use std::path::Path;

use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};

use super::client_certificates::VERIFIED_CLIENTS;
use super::file::{File, YamlBool, choose};
use super::mapping::{Names, Section};
use super::passwords::Users;
use super::rate_limit::RateLimit;
use super::sources::SourceFiles;
use super::tls::Tls;
use crate::text;

/// The headers that the toolkit allows, each with its allowed values. An empty list allows any value.
const HEADERS: [(&str, &[&str]); 5] = [
    ("Content-Security-Policy", &[]),
    ("Strict-Transport-Security", &[]),
    ("X-Content-Type-Options", &["nosniff"]),
    ("X-Frame-Options", &["deny", "sameorigin"]),
    ("X-XSS-Protection", &[]),
];

/// A validated web config.
#[derive(Default)]
pub struct Settings {
    pub tls: Option<Tls>,
    pub users: Users,
    /// Added to every response.
    pub headers: HeaderMap,
    pub rate_limit: Option<RateLimit>,
}

impl Settings {
    pub(super) fn read(path: &Path, sources: &mut SourceFiles) -> Result<Self, String> {
        let text = sources.read(path)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let settings =
            File::parse(&text).and_then(|file| Self::new(file, &mut |name| sources.read(&folder.join(name))));
        settings.map_err(|error| format!("{}: {}", path.display(), text::shortened(&error)))
    }

    fn new(file: File, read: &mut dyn FnMut(&str) -> Result<String, String>) -> Result<Self, String> {
        let within = |section: &'static str| move |error| format!("{section}: {error}");
        let (Section(http), Section(rate_limit)) = (file.http_server_config, file.rate_limit);
        if http.http2 == Some(YamlBool(true)) {
            return Err("http_server_config: http2 is not supported; leave it out or set it to false".into());
        }
        let tls = file.tls_server_config.map(|Section(tls)| Tls::new(&tls, read)).transpose();
        let users = file.basic_auth_users.map(|Names(hashes)| Users::new(hashes)).transpose();
        let settings = Self {
            tls: tls.map_err(within("tls_server_config"))?,
            users: users.map_err(within("basic_auth_users"))?.unwrap_or_default(),
            headers: headers(&http.headers.0).map_err(within("http_server_config"))?,
            rate_limit: RateLimit::configured(&rate_limit).map_err(within("rate_limit"))?,
        };
        let sets_something = !settings.headers.is_empty() || settings.rate_limit.is_some() || http.http2.is_some();
        if settings.protections().is_empty() && !sets_something {
            return Err("the file is empty, or turns nothing on; for plain HTTP without a password, leave out \
                        --web.config.file"
                .into());
        }
        Ok(settings)
    }

    /// Whether every request needs a password or a verified certificate.
    pub fn authenticates_clients(&self) -> bool {
        !self.users.is_empty() || self.tls.as_ref().is_some_and(|tls| tls.protections.contains(&VERIFIED_CLIENTS))
    }

    pub(super) fn protection_missing_from(&self, newer: &Self) -> Option<&'static str> {
        let kept = newer.protections();
        self.protections().into_iter().find(|protection| !kept.contains(protection))
    }

    /// The protections that are on, each named by its key.
    pub(super) fn protections(&self) -> Vec<&'static str> {
        let mut protections = self.tls.as_ref().map_or_else(Vec::new, |tls| tls.protections.clone());
        protections.extend((!self.users.is_empty()).then_some("basic_auth_users"));
        protections
    }
}

fn headers(written: &BTreeMap<String, String>) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    for (name, value) in written {
        let allowed: Vec<_> = choose("headers", name, &HEADERS)?.iter().map(|value| (value, ())).collect();
        if value.is_empty() {
            continue;
        }
        if !allowed.is_empty() {
            choose(name, value, &allowed)?;
        }
        match (HeaderName::try_from(name), HeaderValue::try_from(value.trim())) {
            (Ok(name), Ok(value)) => headers.insert(name, value),
            _ => return Err(format!("{name}: the value must be one line of text")),
        };
    }
    Ok(headers)
}
