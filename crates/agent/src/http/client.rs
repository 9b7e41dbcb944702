//! An HTTP client that is bounded in time and size, and gives its token only to the host asked.
//!
//! It follows no redirect, and sends a token in clear only over loopback. It honours `HTTPS_PROXY`
//! and `NO_PROXY`, but never for loopback.

use std::io::Read;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use dropsleuth_core::text::printable;
use ureq::http::{Request, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::tls;

/// How much of a refusal's body goes into the error.
const REASON_BYTES: u64 = 300;
const IN_CLEAR: &str = "the token would cross the network in clear: use https, not http";

#[derive(Clone)]
pub struct ClientOptions {
    /// For the whole of one request.
    pub timeout: Duration,
    /// Sent as `Authorization: Bearer`.
    pub token: Option<String>,
    /// The authorities to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// Whether to pass by any proxy.
    pub direct: bool,
    /// The largest answer, in bytes.
    pub size_limit: u64,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            token: None,
            ca_file: None,
            direct: false,
            size_limit: 64 << 20,
        }
    }
}

impl ClientOptions {
    /// A server's address as people type it, made ready for a path to be added. A bare `host` has
    /// `default_port`. Without a scheme it means `https` if there is an authority to trust, or a
    /// token that would leave this host.
    pub fn base_url(&self, text: &str, default_port: u16) -> Result<String, String> {
        let url = with_scheme_and_port(text, default_port)?;
        let is_secret = self.ca_file.is_some() || (self.token.is_some() && is_exposed(&url));
        Ok(if is_secret && !text.contains("://") { url.replacen("http", "https", 1) } else { url })
    }
}

/// Cheap to clone, and usable from many threads. Its errors name the cause but not the address.
#[derive(Clone)]
pub struct Client {
    agent: ureq::Agent,
    options: ClientOptions,
}

impl Client {
    pub fn new(options: ClientOptions) -> Result<Self> {
        let authorities = match &options.ca_file {
            Some(path) => tls::certificates(path)?,
            None => tls::system_authorities(),
        };
        let roots = authorities.iter().map(|der| Certificate::from_der(der).to_owned());
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(tls::provider())
            .root_certs(RootCerts::from(roots));
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(options.timeout))
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("dropsleuth/", env!("CARGO_PKG_VERSION")));
        Ok(Self { agent: config.build().new_agent(), options })
    }

    /// The body of a successful answer. `query` is escaped here.
    pub fn get(&self, url: &str, query: &[(&str, &str)]) -> Result<Vec<u8>> {
        let url = match query {
            [] => url.to_owned(),
            _ => format!("{url}{}{}", if url.contains('?') { '&' } else { '?' }, form(query)),
        };
        self.send(Request::get(url), ())
    }

    pub fn post_form(&self, url: &str, fields: &[(&str, &str)]) -> Result<Vec<u8>> {
        let kind = "application/x-www-form-urlencoded";
        self.send(Request::post(url).header(header::CONTENT_TYPE, kind), form(fields))
    }

    pub(crate) fn post_json(&self, url: &str, body: &impl serde::Serialize) -> Result<Vec<u8>> {
        let request = Request::post(url).header(header::CONTENT_TYPE, "application/json");
        self.send(request, serde_json::to_vec(body)?)
    }

    fn send(
        &self,
        mut request: ureq::http::request::Builder,
        body: impl ureq::AsSendBody,
    ) -> Result<Vec<u8>> {
        if let Some(token) = &self.options.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = request.body(body)?;
        ensure!(self.options.token.is_none() || !is_exposed(&request.uri().to_string()), IN_CLEAR);
        let is_direct = self.options.direct || request.uri().host().is_some_and(is_loopback);
        let proxy = self.agent.config().proxy().filter(|_| !is_direct).cloned();
        let request = self.agent.configure_request(request).proxy(proxy).build();
        let mut response = self.agent.run(request).map_err(|error| self.explain(error))?;
        let status = response.status();
        let limit = if status.is_success() { self.options.size_limit } else { REASON_BYTES };
        let mut body = Vec::new();
        let read = response.body_mut().as_reader().take(limit + 1).read_to_end(&mut body);
        if status.is_redirection() {
            bail!("it answered {status}, and redirects are not followed: give the final address");
        } else if !status.is_success() {
            bail!("it answered {status}: {}", printable(String::from_utf8_lossy(&body).trim()));
        }
        read.map_err(|error| self.explain(error.into()))?;
        ensure!(body.len() as u64 <= limit, "its answer is larger than the limit of {limit} bytes");
        Ok(body)
    }

    fn explain(&self, error: ureq::Error) -> anyhow::Error {
        match error {
            ureq::Error::Timeout(_) => {
                anyhow!("no answer within {}", humantime::format_duration(self.options.timeout))
            }
            ureq::Error::Io(error) => error.into(),
            other => other.into(),
        }
    }
}

fn form(fields: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish()
}

/// Whether a URL's host is this machine.
pub(crate) fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|it| it.to_canonical().is_loopback())
}

/// Whether others on the network could read a request to this URL.
fn is_exposed(url: &str) -> bool {
    let is_safe =
        |uri: Uri| uri.scheme_str() == Some("https") || uri.host().is_some_and(is_loopback);
    !url.parse().is_ok_and(is_safe)
}

/// For an agent's URL, in which a password is the token.
pub(crate) fn check_password(url: &str) -> Result<()> {
    let has_password = url.parse::<Uri>()?.authority().is_some_and(|it| it.as_str().contains('@'));
    ensure!(!has_password || !is_exposed(url), IN_CLEAR);
    Ok(())
}

/// A whole `http` or `https` URL, unchanged.
pub(crate) fn check_url(text: &str) -> Result<String, String> {
    let uri =
        text.trim().parse::<Uri>().ok().filter(|uri| uri.host().is_some_and(|it| !it.is_empty()));
    match uri.as_ref().and_then(Uri::scheme_str) {
        Some("http" | "https") => Ok(text.trim().to_owned()),
        _ => Err("write a URL such as http://host:port or https://host/path".into()),
    }
}

fn with_scheme_and_port(text: &str, default_port: u16) -> Result<String, String> {
    let text = text.trim().trim_end_matches('/');
    if text.contains("://") {
        return check_url(text);
    }
    let url = check_url(&format!("http://{text}"))?;
    let is_bare = !text.contains('/') && url.parse::<Uri>().is_ok_and(|uri| uri.port().is_none());
    let has_bad_port = is_bare && text.rsplit(']').next().is_some_and(|end| end.contains(':'));
    match (is_bare, has_bad_port) {
        (_, true) => Err("write the port as a number, and an IPv6 address in brackets".into()),
        (true, _) => Ok(format!("{url}:{default_port}")),
        _ => Ok(url),
    }
}
