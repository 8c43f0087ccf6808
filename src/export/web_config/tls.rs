//! Builds the rustls configuration from `tls_server_config`.

use std::sync::Arc;
use std::time::Duration;

use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};

use super::client_certificates::ClientPolicy;
use super::{algorithms, file};
use crate::text;

/// Each handshake sends the whole chain, and clients refuse a much longer one.
const MAX_CHAIN_BYTES: usize = 64 << 10;

pub struct Tls {
    /// The error says why a certificate or key file cannot be used. The file may be written later.
    pub server: Result<TlsServer, String>,
    pub(super) protections: Vec<&'static str>,
}

pub struct TlsServer {
    pub config: Arc<ServerConfig>,
    /// When the server's certificate expires, since the Unix epoch.
    pub expiry: Duration,
}

impl Tls {
    /// Fails if the section itself is invalid. `read` returns the text of a file that the section names.
    pub(super) fn new(
        file: &file::Tls,
        read: &mut dyn FnMut(&str) -> Result<String, String>,
        warn: &mut dyn FnMut(String),
    ) -> Result<Self, String> {
        let chain =
            PemSource::find("cert", &file.cert, &file.cert_file, warn)?.ok_or("cert_file or cert is missing")?;
        let key = PemSource::find("key", &file.key, &file.key_file, warn)?.ok_or("key_file or key is missing")?;
        let authorities = PemSource::find("client_ca", &file.client_ca, &file.client_ca_file, warn)?;
        let clients = ClientPolicy::new(file, authorities.as_ref().map(|source| source.key.as_str()), warn)?;
        let mut protections = vec!["tls_server_config"];
        protections.extend(clients.iter().flat_map(ClientPolicy::protections));
        let provider = Arc::new(algorithms::provider(file, warn)?);
        let builder = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&algorithms::versions(file, &provider, warn)?)
            .map_err(|error| error.to_string())?;

        let load = || {
            let (identity, expiry) = identity(&chain.load(read)?, &key.load(read)?, &provider)?;
            let authorities = authorities.as_ref().map(|source| source.load(read)?.certificates()).transpose()?;
            let builder = match clients {
                Some(clients) => builder
                    .with_client_cert_verifier(clients.into_verifier(authorities.unwrap_or_default(), &provider)?),
                None => builder.with_no_client_auth(),
            };
            let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
            config.ignore_client_order = file.prefer_server_cipher_suites.is_none_or(|switch| switch.0);
            config.alpn_protocols = vec![b"http/1.1".to_vec(), b"http/1.0".to_vec()];
            // A resumed session would skip the check of the client's certificate.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
            Ok(TlsServer { config: Arc::new(config), expiry })
        };
        let names_a_file = [&chain, &key].into_iter().chain(&authorities).any(|source| source.is_file);
        match load() {
            Err(error) if !names_a_file => Err(error),
            server => Ok(Self { server, protections }),
        }
    }
}

/// A key whose value is PEM text, or the path of a file with PEM text.
struct PemSource<'a> {
    key: String,
    value: &'a str,
    is_file: bool,
}

impl<'a> PemSource<'a> {
    fn find(
        key: &str,
        inline: &'a Option<String>,
        path: &'a Option<String>,
        warn: &mut dyn FnMut(String),
    ) -> Result<Option<Self>, String> {
        match (inline.as_deref().unwrap_or_default(), path.as_deref().unwrap_or_default()) {
            ("", "") => Ok(None),
            (text, "") => Ok(Some(Self { key: key.into(), value: text, is_file: false })),
            (_, path) if path.contains("-----BEGIN") => Err(format!("{key}_file needs a path; for PEM text use {key}")),
            (text, path) => {
                if !text.is_empty() {
                    warn(format!("{key} has no effect beside {key}_file"));
                }
                Ok(Some(Self { key: format!("{key}_file"), value: path, is_file: true }))
            }
        }
    }

    fn load(&self, read: &mut dyn FnMut(&str) -> Result<String, String>) -> Result<Pem, String> {
        let Self { key, value, is_file } = self;
        let (origin, text) = match is_file {
            true => (format!("{key} {value}"), read(value).map_err(|error| format!("{key}: {error}"))?),
            false => (key.clone(), value.to_string()),
        };
        // PEM ignores space around its lines, but rustls does not.
        Ok(Pem { origin, text: text.lines().flat_map(|line| [line.trim(), "\n"]).collect() })
    }
}

struct Pem {
    /// The key or file name, for error messages.
    origin: String,
    text: String,
}

impl Pem {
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
