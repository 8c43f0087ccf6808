//! Verifies client certificates: Go's five `ClientAuthType` values, and a list of allowed names.

use std::net::IpAddr;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{ExtendedKeyUsage, SubjectAltName};
use x509_cert::spki::ObjectIdentifier;

use super::file::{self, choose};

pub const VERIFIED_CLIENTS: &str = "RequireAndVerifyClientCert";

/// The handshake can list the authorities for the client, in a field of 64 KiB. A longer list is left out.
const MAX_HINT_BYTES: usize = 32 << 10;

const CLIENT_AUTH: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.2");

#[derive(Clone, Copy)]
struct AuthType {
    required: bool,
    verified: bool,
}

const AUTH_TYPES: [(&str, Option<AuthType>); 6] = [
    (VERIFIED_CLIENTS, Some(AuthType { required: true, verified: true })),
    ("VerifyClientCertIfGiven", Some(AuthType { required: false, verified: true })),
    ("RequireAnyClientCert", Some(AuthType { required: true, verified: false })),
    ("RequireClientCert", Some(AuthType { required: true, verified: false })),
    ("RequestClientCert", Some(AuthType { required: false, verified: false })),
    ("NoClientCert", None),
];

/// What the web config asks of clients. It is known before the authorities' file is read.
pub struct ClientPolicy {
    required: bool,
    verified: bool,
    /// If `None`, any name is accepted.
    allowed_names: Option<Vec<String>>,
}

impl ClientPolicy {
    /// `None` if clients are not asked for a certificate. `authorities_key` is the key that gives the authorities.
    pub fn new(
        file: &file::Tls,
        authorities_key: Option<&str>,
        warn: &mut dyn FnMut(String),
    ) -> Result<Option<Self>, String> {
        let word = file.client_auth_type.as_deref().unwrap_or_default();
        let auth_type = if word.is_empty() { None } else { choose("client_auth_type", word, &AUTH_TYPES)? };
        let allowed_names = file.client_allowed_sans.clone();
        let verified = auth_type.is_some_and(|auth_type| auth_type.verified);
        let required = auth_type.is_some_and(|auth_type| auth_type.required) || allowed_names.is_some();
        // The toolkit accepts some of these combinations, and then admits every client although the file looks strict.
        let restriction = authorities_key.or(allowed_names.as_ref().map(|_| "client_allowed_sans"));
        if let Some(key) = restriction.filter(|_| !verified) {
            return Err(format!("{key} has no effect without client_auth_type: {VERIFIED_CLIENTS}"));
        }
        // The toolkit would trust every public authority.
        if verified && required && authorities_key.is_none() {
            warn(format!("every client is refused, because {word} needs client_ca_file or client_ca"));
        }
        if allowed_names.as_ref().is_some_and(Vec::is_empty) {
            warn("every client is refused, because client_allowed_sans is empty".into());
        }
        Ok(auth_type.map(|_| Self { required, verified, allowed_names }))
    }

    pub fn protections(&self) -> impl Iterator<Item = &'static str> {
        let named = self.allowed_names.as_ref().map(|_| "client_allowed_sans");
        (self.required && self.verified).then_some(VERIFIED_CLIENTS).into_iter().chain(named)
    }

    pub fn into_verifier(
        self,
        authorities: Vec<CertificateDer<'static>>,
        provider: &Arc<CryptoProvider>,
    ) -> Result<Arc<dyn ClientCertVerifier>, String> {
        Ok(Arc::new(ClientCertificates {
            required: self.required,
            authorities: self.verified.then(|| Authorities::new(authorities, provider)).transpose()?,
            allowed_names: self.allowed_names,
            algorithms: provider.signature_verification_algorithms,
        }))
    }
}

#[derive(Debug)]
struct ClientCertificates {
    required: bool,
    /// If `None`, any certificate is accepted.
    authorities: Option<Authorities>,
    allowed_names: Option<Vec<String>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for ClientCertificates {
    fn client_auth_mandatory(&self) -> bool {
        self.required
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        let chains = self.authorities.as_ref().and_then(|authorities| authorities.chains.as_ref());
        chains.map_or(&[], |chains| chains.root_hint_subjects())
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if let Some(authorities) = &self.authorities {
            authorities.verify(leaf, intermediates, now)?;
        }
        if let Some(allowed) = &self.allowed_names
            && !names(leaf)?.iter().any(|name| allowed.contains(name))
        {
            return Err(CertificateError::NotValidForName.into());
        }
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[derive(Debug)]
struct Authorities {
    certificates: Vec<CertificateDer<'static>>,
    /// `None` if there are no certificates.
    chains: Option<Arc<dyn ClientCertVerifier>>,
}

impl Authorities {
    fn new(certificates: Vec<CertificateDer<'static>>, provider: &Arc<CryptoProvider>) -> Result<Self, String> {
        let mut roots = RootCertStore::empty();
        for (number, certificate) in (1..).zip(&certificates) {
            roots.add(certificate.clone()).map_err(|error| format!("client authority {number}: {error}"))?;
        }
        let hint_bytes: usize = roots.subjects().iter().map(|subject| subject.as_ref().len()).sum();
        let mut builder = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        if hint_bytes > MAX_HINT_BYTES {
            builder = builder.clear_root_hint_subjects();
        }
        let chains = (!certificates.is_empty()).then(|| builder.build()).transpose();
        Ok(Self { certificates, chains: chains.map_err(|error| format!("client authorities: {error}"))? })
    }

    fn verify(&self, leaf: &CertificateDer, intermediates: &[CertificateDer], now: UnixTime) -> Result<(), Error> {
        if !self.certificates.iter().any(|certificate| certificate == leaf) {
            let chains = self.chains.as_ref().ok_or(CertificateError::UnknownIssuer)?;
            return chains.verify_client_cert(leaf, intermediates, now).map(drop);
        }
        // Go admits a client whose own certificate is listed. webpki refuses such a certificate if it has CA:TRUE,
        // which `openssl req -x509` sets.
        let leaf = parse(leaf)?;
        let leaf = leaf.tbs_certificate();
        let purposes = leaf.get_extension::<ExtendedKeyUsage>().map_err(|_| CertificateError::BadEncoding)?;
        if purposes.is_some_and(|(_, purposes)| !purposes.0.contains(&CLIENT_AUTH)) {
            return Err(CertificateError::InvalidPurpose.into());
        }
        let [start, end] = [leaf.validity().not_before, leaf.validity().not_after].map(|time| time.to_unix_duration());
        match now.as_secs() {
            now if now < start.as_secs() => Err(CertificateError::NotValidYet.into()),
            now if now > end.as_secs() => Err(CertificateError::Expired.into()),
            _ => Ok(()),
        }
    }
}

fn parse(certificate: &CertificateDer) -> Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}

/// The certificate's subject alternative names, formatted as Go does.
fn names(certificate: &CertificateDer) -> Result<Vec<String>, CertificateError> {
    let extension = parse(certificate)?.tbs_certificate().get_extension::<SubjectAltName>();
    let names = extension.map_err(|_| CertificateError::BadEncoding)?.into_iter().flat_map(|(_, names)| names.0);
    let text = |name| match name {
        GeneralName::DnsName(text) | GeneralName::Rfc822Name(text) | GeneralName::UniformResourceIdentifier(text) => {
            Some(text.to_string())
        }
        GeneralName::IpAddress(octets) => {
            let v4 = <[u8; 4]>::try_from(octets.as_bytes()).map(IpAddr::from);
            let address = v4.or_else(|_| <[u8; 16]>::try_from(octets.as_bytes()).map(IpAddr::from));
            address.ok().map(|address| address.to_canonical().to_string())
        }
        _ => None,
    };
    Ok(names.filter_map(text).collect())
}
