//! Builds the rustls configuration from `tls_server_config`.

use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ServerConfig, SupportedCipherSuite, SupportedProtocolVersion};
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};

use super::client_certificates::ClientCertificates;
use super::file::{self, choose};
use crate::text;

/// Each handshake sends the whole chain, and clients refuse a much longer one.
const MAX_CHAIN_BYTES: usize = 64 << 10;

pub struct Tls {
    pub server: Arc<ServerConfig>,
    /// When the server's certificate expires, since the Unix epoch.
    pub expiry: Duration,
    pub(super) protections: Vec<&'static str>,
}

impl Tls {
    /// `read` returns the text of a file that the section names.
    pub(super) fn new(file: &file::Tls, read: &mut dyn FnMut(&str) -> Result<String, String>) -> Result<Self, String> {
        let chain = Pem::find("cert", &file.cert, &file.cert_file, read)?.ok_or("cert_file or cert is missing")?;
        let key = Pem::find("key", &file.key, &file.key_file, read)?.ok_or("key_file or key is missing")?;
        let authorities = Pem::find("client_ca", &file.client_ca, &file.client_ca_file, read)?;

        let provider = Arc::new(provider(file)?);
        let (identity, expiry) = identity(&chain, &key, &provider)?;
        let clients = ClientCertificates::new(file, authorities.map(|pem| pem.certificates()).transpose()?, &provider)?;
        let mut protections = vec!["tls_server_config"];
        protections.extend(clients.iter().flat_map(ClientCertificates::protections));

        let builder = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions(file)?)
            .map_err(|_| "none of cipher_suites works with this max_version")?;
        let builder = match clients {
            Some(clients) => builder.with_client_cert_verifier(Arc::new(clients)),
            None => builder.with_no_client_auth(),
        };
        let mut server = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
        server.ignore_client_order = file.prefer_server_cipher_suites.is_none_or(|switch| switch.0);
        server.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        // A resumed session would skip the check of the client's certificate.
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        Ok(Self { server: Arc::new(server), expiry, protections })
    }
}

/// PEM text, given in the config or in a file that it names.
struct Pem {
    /// The key or file name, for error messages.
    origin: String,
    text: String,
}

impl Pem {
    fn find(
        key: &str,
        inline: &str,
        path: &str,
        read: &mut dyn FnMut(&str) -> Result<String, String>,
    ) -> Result<Option<Self>, String> {
        let (origin, text) = match (inline, path) {
            ("", "") => return Ok(None),
            (text, "") => (key.to_owned(), text.to_owned()),
            ("", path) if path.contains("-----BEGIN") => {
                return Err(format!("{key}_file needs a path; for PEM text use {key}"));
            }
            ("", path) => (format!("{key}_file {path}"), read(path).map_err(|error| format!("{key}_file: {error}"))?),
            _ => return Err(format!("give {key} or {key}_file, not both")),
        };
        // PEM ignores space around its lines, but rustls does not.
        Ok(Some(Self { origin, text: text.lines().flat_map(|line| [line.trim(), "\n"]).collect() }))
    }

    /// Returns at least one certificate.
    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, String> {
        match CertificateDer::pem_slice_iter(self.text.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(certificates) if certificates.is_empty() => Err(format!("{} contains no PEM certificate", self.origin)),
            Ok(certificates) => Ok(certificates),
            Err(_) => Err(format!("{} is truncated or damaged", self.origin)),
        }
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>, String> {
        if self.text.contains("ENCRYPTED PRIVATE KEY") || self.text.contains("Proc-Type: 4,ENCRYPTED") {
            return Err(format!("{} has a passphrase; remove it with `openssl pkey`", self.origin));
        }
        PrivateKeyDer::from_pem_slice(self.text.as_bytes())
            .map_err(|_| format!("{} contains no complete PEM private key", self.origin))
    }
}

/// The server's certificate with its key, and the time at which it expires.
fn identity(chain: &Pem, key: &Pem, provider: &CryptoProvider) -> Result<(CertifiedKey, Duration), String> {
    let certificates = chain.certificates()?;
    if certificates.iter().map(|certificate| certificate.len()).sum::<usize>() > MAX_CHAIN_BYTES {
        return Err(format!("{} has more than {} of certificates", chain.origin, text::bytes(MAX_CHAIN_BYTES as u64)));
    }
    let signer = provider.key_provider.load_private_key(key.private_key()?).map_err(|_| {
        format!("{} is not supported; use RSA of 2048 to 4096 bits, ECDSA P-256 or P-384, or Ed25519", key.origin)
    })?;
    // rustls can compare the key with the certificate too, but refuses the version 1 certificates of `openssl x509
    // -req`.
    let leaf = Certificate::from_der(&certificates[0]).map_err(|error| format!("{}: {error}", chain.origin))?;
    let leaf = leaf.tbs_certificate();
    if signer.public_key().as_deref() != leaf.subject_public_key_info().to_der().ok().as_deref() {
        return Err(format!("{} is not the key of the first certificate in {}", key.origin, chain.origin));
    }
    Ok((CertifiedKey::new(certificates, signer), leaf.validity().not_after.to_unix_duration()))
}

fn versions(file: &file::Tls) -> Result<Vec<&'static SupportedProtocolVersion>, String> {
    let position = |key, written: &Option<String>, default| {
        written.as_ref().map_or(Ok(default), |word| choose(key, word, &[("TLS12", 0), ("TLS13", 1)]))
    };
    let (min, max) = (position("min_version", &file.min_version, 0)?, position("max_version", &file.max_version, 1)?);
    if min > max {
        return Err("min_version is above max_version".into());
    }
    Ok([&TLS12, &TLS13][min..=max].to_vec())
}

fn provider(file: &file::Tls) -> Result<CryptoProvider, String> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with a C compiler alone")]
    let mut provider = ring::default_provider();
    if !file.cipher_suites.is_empty() {
        let iana_name = |suite: &SupportedCipherSuite| format!("{:?}", suite.suite()).replace("TLS13_", "TLS_");
        let known: Vec<_> = provider.cipher_suites.iter().map(|suite| (iana_name(suite), *suite)).collect();
        // As in Go, the list chooses among the suites of TLS 1.2 only.
        provider.cipher_suites.retain(|suite| suite.tls13().is_some());
        for name in &file.cipher_suites {
            let suite = choose("cipher_suites", name, &known)?;
            if !provider.cipher_suites.contains(&suite) {
                provider.cipher_suites.push(suite);
            }
        }
    }
    if !file.curve_preferences.is_empty() {
        use ring::kx_group::{SECP256R1, SECP384R1, X25519};
        let known = [("X25519", X25519), ("CurveP256", SECP256R1), ("CurveP384", SECP384R1)];
        let chosen = file.curve_preferences.iter().map(|name| choose("curve_preferences", name, &known));
        provider.kx_groups = chosen.collect::<Result<_, _>>()?;
    }
    Ok(provider)
}
