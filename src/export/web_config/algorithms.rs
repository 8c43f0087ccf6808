//! Chooses the TLS versions, cipher suites and curves.
//!
//! The toolkit offers some that rustls does not. Those are skipped with a warning, so the agent never offers more than
//! the file allows.

use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};
use rustls::crypto::{CryptoProvider, ring};
use rustls::version::{TLS12, TLS13};
use rustls::{SupportedCipherSuite, SupportedProtocolVersion};

use super::file::{self, choose};

const VERSIONS: [(&str, u8); 4] = [("TLS10", 10), ("TLS11", 11), ("TLS12", 12), ("TLS13", 13)];

/// The suites that some release of Go lists as secure, and rustls lacks.
const UNSUPPORTED_SUITES: [&str; 10] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA",
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
];
const UNSUPPORTED_CURVES: [&str; 1] = ["CurveP521"];

pub fn provider(file: &file::Tls, warn: &mut dyn FnMut(String)) -> Result<CryptoProvider, String> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
    let mut provider = ring::default_provider();
    if !file.cipher_suites.is_empty() {
        let iana_name = |suite: &SupportedCipherSuite| format!("{:?}", suite.suite()).replace("TLS13_", "TLS_");
        let known: Vec<_> = provider.cipher_suites.iter().map(|suite| (iana_name(suite), *suite)).collect();
        // As in Go, the list chooses among the suites of TLS 1.2 only.
        provider.cipher_suites.retain(|suite| suite.tls13().is_some());
        for suite in choose_supported("cipher_suites", &file.cipher_suites, &known, &UNSUPPORTED_SUITES, warn)? {
            if !provider.cipher_suites.contains(&suite) {
                provider.cipher_suites.push(suite);
            }
        }
    }
    if !file.curve_preferences.is_empty() {
        let known = [("X25519", X25519), ("CurveP256", SECP256R1), ("CurveP384", SECP384R1)];
        provider.kx_groups =
            choose_supported("curve_preferences", &file.curve_preferences, &known, &UNSUPPORTED_CURVES, warn)?;
        if provider.kx_groups.is_empty() {
            return Err("none of curve_preferences is supported; add X25519, CurveP256 or CurveP384".into());
        }
    }
    Ok(provider)
}

/// The versions that the file allows and `provider` has a suite for. There is at least one.
pub fn versions(
    file: &file::Tls,
    provider: &CryptoProvider,
    warn: &mut dyn FnMut(String),
) -> Result<Vec<&'static SupportedProtocolVersion>, String> {
    let number =
        |key, word: &Option<String>, default| word.as_ref().map_or(Ok(default), |word| choose(key, word, &VERSIONS));
    let allowed = number("min_version", &file.min_version, 12)?..=number("max_version", &file.max_version, 13)?;
    if *allowed.end() < 12 {
        return Err("max_version must be TLS12 or TLS13; older versions are not supported".into());
    }
    if allowed.is_empty() {
        return Err("min_version is above max_version".into());
    }
    if *allowed.start() < 12 {
        warn("min_version: TLS 1.0 and 1.1 are not supported, so clients need TLS 1.2 or later".into());
    }
    let has_tls12_suite = provider.cipher_suites.iter().any(|suite| suite.tls13().is_none());
    match (allowed.contains(&12), allowed.contains(&13)) {
        (true, true) if has_tls12_suite => Ok(vec![&TLS12, &TLS13]),
        (true, false) if has_tls12_suite => Ok(vec![&TLS12]),
        (true, false) => {
            Err("none of cipher_suites works with max_version TLS12; add a TLS_ECDHE suite with GCM".into())
        }
        (true, true) => {
            warn("cipher_suites has no supported suite for TLS 1.2, so clients need TLS 1.3".into());
            Ok(vec![&TLS13])
        }
        (false, _) => Ok(vec![&TLS13]),
    }
}

/// Looks up each of `names`. A name in `unsupported` is skipped, and any other unknown name is an error.
fn choose_supported<T: Clone>(
    key: &str,
    names: &[String],
    supported: &[(impl AsRef<str>, T)],
    unsupported: &[&str],
    warn: &mut dyn FnMut(String),
) -> Result<Vec<T>, String> {
    let is_unsupported = |name: &&str| unsupported.iter().any(|other| other.eq_ignore_ascii_case(name));
    let (skipped, chosen): (Vec<_>, Vec<_>) = names.iter().map(String::as_str).partition(is_unsupported);
    if !skipped.is_empty() {
        warn(format!("{key}: skipping what is not supported: {}", skipped.join(", ")));
    }
    chosen.into_iter().map(|name| choose(key, name, supported)).collect()
}
