//! Certificates and keys from PEM files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::Deserialize;

/// Where Debian, Red Hat, SUSE and Alpine keep the authorities that they trust.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is far lighter to build")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn pem_file(path: &Path) -> Result<Vec<u8>> {
    Ok(std::io::read_to_string(dropsleuth_input::decoded(std::fs::File::open(path)?))?.into())
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = || {
        let found: Vec<_> =
            CertificateDer::pem_slice_iter(&pem_file(path)?).collect::<Result<_, _>>()?;
        ensure!(!found.is_empty(), "it holds no certificate in PEM form");
        Ok(found)
    };
    read().with_context(|| format!("cannot use the certificate file {}", path.display()))
}

pub fn system_authorities() -> Vec<CertificateDer<'static>> {
    let chosen = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
    let mut bundles = chosen.into_iter().chain(SYSTEM_BUNDLES.map(PathBuf::from));
    bundles.find_map(|path| certificates(&path).ok()).unwrap_or_default()
}

pub fn server_config(files: &Tls) -> Result<Arc<ServerConfig>> {
    let chain = certificates(&files.cert_file)?;
    let with_key = || -> Result<_> {
        let key = PrivateKeyDer::from_pem_slice(&pem_file(&files.key_file)?)
            .context("it holds no unencrypted private key in PEM form")?;
        Ok(ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?)
    };
    let config = with_key();
    Ok(Arc::new(
        config.with_context(|| format!("cannot use the key file {}", files.key_file.display()))?,
    ))
}
