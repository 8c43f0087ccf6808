//! Validates a web config, and turns it into the settings that the server uses.

use std::collections::BTreeMap;
use std::path::Path;

use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};

use super::client_certificates::VERIFIED_CLIENTS;
use super::file::{File, choose};
use super::mapping::{Names, Section};
use super::passwords::Users;
use super::rate_limit::RateLimit;
use super::sources::SourceFiles;
use super::tls::Tls;
use super::yaml;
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
    /// What is skipped, or is probably a mistake. None of it lets a client in.
    pub(super) warnings: Vec<String>,
}

impl Settings {
    pub(super) fn read(path: &Path, sources: &mut SourceFiles) -> Result<Self, String> {
        let text = sources.read(path)?;
        let folder = path.parent().unwrap_or(Path::new(""));
        let located = |message: &str| format!("{}: {}", path.display(), text::shortened(message));
        let pasted = yaml::pasted_characters(&text);
        let mut settings = File::parse(&text)
            .and_then(|file| Self::new(file, &mut |name| sources.read(&folder.join(name))))
            .map_err(|error| located(pasted.as_ref().unwrap_or(&error)))?;
        settings.warnings = pasted.iter().chain(&settings.warnings).map(|warning| located(warning)).collect();
        if settings.protections().is_empty() {
            settings.warnings.push("the web config turns on neither TLS nor passwords".into());
        }
        if let Some(Tls { server: Err(error), .. }) = &mut settings.tls {
            *error = located(&format!("tls_server_config: {error}"));
        }
        Ok(settings)
    }

    fn new(mut file: File, read: &mut dyn FnMut(&str) -> Result<String, String>) -> Result<Self, String> {
        let (Section(http), Section(rate_limit)) = (file.http_server_config, file.rate_limit);
        let empty_tls = file.tls_server_config.take_if(|Section(tls)| *tls == Default::default());
        let empty_users = file.basic_auth_users.take_if(|Names(users)| users.is_empty());
        let mut warnings = Vec::new();
        let mut settings = Self {
            tls: in_section("tls_server_config", &mut warnings, |warn| {
                file.tls_server_config.map(|Section(tls)| Tls::new(&tls, read, warn)).transpose()
            })?,
            users: in_section("basic_auth_users", &mut warnings, |warn| {
                file.basic_auth_users.map_or(Ok(Users::default()), |Names(hashes)| Users::new(hashes, warn))
            })?,
            headers: in_section("http_server_config", &mut warnings, |_| headers(&http.headers.0))?,
            rate_limit: in_section("rate_limit", &mut warnings, |warn| RateLimit::configured(&rate_limit, warn))?,
            warnings,
        };
        // A truncated file, or a template with a missing secret, has an empty section.
        if let Some(section) = empty_users.and(Some("basic_auth_users")).or(empty_tls.and(Some("tls_server_config"))) {
            let message = format!("{section}: the key has no value; give it one, or remove it");
            if !settings.authenticates_clients() {
                return Err(message);
            }
            settings.warnings.push(message);
        }
        // `http2` needs nothing more: a client that offers HTTP/2 falls back to HTTP/1.1.
        let sets_http = http.http2.is_some() || !http.headers.0.is_empty();
        let sets_rate_limit = rate_limit.interval.is_some() || rate_limit.burst.is_some();
        if settings.protections().is_empty() && !sets_http && !sets_rate_limit {
            return Err("the file is empty, or sets nothing; for plain HTTP without a password, leave out \
                        --web.config.file"
                .into());
        }
        Ok(settings)
    }

    /// Why a certificate or key file cannot be used. No client is served with such settings.
    pub(super) fn certificate_error(&self) -> Option<&String> {
        self.tls.as_ref()?.server.as_ref().err()
    }

    /// Fails if a certificate or key file cannot be used.
    pub(super) fn usable(self) -> Result<Self, String> {
        self.certificate_error().cloned().map_or(Ok(self), Err)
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

/// Validates one section, and puts its name before each error and warning.
fn in_section<T>(
    name: &str,
    warnings: &mut Vec<String>,
    validate: impl FnOnce(&mut dyn FnMut(String)) -> Result<T, String>,
) -> Result<T, String> {
    validate(&mut |warning| warnings.push(format!("{name}: {warning}"))).map_err(|error| format!("{name}: {error}"))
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
        // A long policy is often written over several lines.
        let line = value.trim().replace(['\r', '\n'], " ");
        match (HeaderName::try_from(name), HeaderValue::try_from(line)) {
            (Ok(name), Ok(value)) => headers.insert(name, value),
            _ => return Err(format!("{name}: the value has a control character")),
        };
    }
    Ok(headers)
}
