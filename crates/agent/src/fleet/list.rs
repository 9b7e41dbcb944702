//! The file that lists agents: `[NAME] ADDRESS [LABEL=VALUE]...` on each line.

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{Trait, without_password};
use crate::config::DEFAULT_PORT;
use crate::http::client::ClientOptions;

/// Beyond this, Prometheus is the way.
const MOST_AGENTS: usize = 2000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub name: Option<String>,
    pub url: String,
    /// For showing: without a password, and without a scheme that goes without saying.
    pub address: String,
    pub labels: Vec<Trait>,
}

/// An agent that is listed twice is taken once.
pub fn parse(text: &str, options: &ClientOptions) -> Result<Vec<Entry>> {
    let text = text.replace("\r\n", "\n");
    let (mut entries, mut seen) = (Vec::new(), HashSet::new());
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let entry = entry(line, options).with_context(|| format!("line {}", index + 1))?;
        entries.extend(entry.filter(|entry| seen.insert(entry.url.to_lowercase())));
        ensure!(
            entries.len() <= MOST_AGENTS,
            "it lists more than {MOST_AGENTS} agents; for so many, use --prometheus"
        );
    }
    ensure!(!entries.is_empty(), "it lists no agent; write one HOST:PORT or URL on each line");
    Ok(entries)
}

fn entry(line: &str, options: &ClientOptions) -> Result<Option<Entry>> {
    let line = line.split('#').next().unwrap_or_default();
    let words = line.split(|c: char| c.is_whitespace() || c == ',');
    let words = words.map(|word| word.trim_matches(['"', '\''])).filter(|word| !word.is_empty());
    let (labels, words): (Vec<_>, Vec<_>) = words.partition(|word| word.contains('='));
    let labels = labels.into_iter().filter_map(|label| label.split_once('='));
    let mut labels: Vec<Trait> = labels.map(|(name, value)| (name.into(), value.into())).collect();
    let (name, address) = match words[..] {
        [] if labels.is_empty() => return Ok(None),
        [address] => (None, address),
        [first, _, ..] if first.trim_end_matches(':').contains(':') => {
            bail!("write one agent on each line, with its name before its address")
        }
        [name, address] => (Some(name), address),
        // The form of the mesh's list of peers.
        [name, address, site] if address.contains(':') => {
            labels.push(("site".into(), site.into()));
            (Some(name), address)
        }
        _ => bail!("write [NAME] HOST:PORT or URL, and then any LABEL=VALUE"),
    };
    let address = match address.split_once("://") {
        Some((scheme, rest)) => format!("{}://{rest}", scheme.to_lowercase()),
        None => address.to_owned(),
    };
    let base = address.trim_end_matches('/');
    let base = base.trim_end_matches("/metrics").trim_end_matches("/api/v1/report");
    let url = options.base_url(base, DEFAULT_PORT).map_err(|error| anyhow!(error))?;
    let implied =
        if base.contains("://") || url.starts_with("http:") { "http://" } else { "https://" };
    let address = without_password(&url).trim_start_matches(implied).to_owned();
    Ok(Some(Entry {
        name: name.map(|name| name.trim_end_matches(':').into()),
        url,
        address,
        labels,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Vec<Entry>> {
        super::parse(text, &ClientOptions::default())
    }

    #[test]
    fn a_bare_address_means_https_with_an_authority_or_a_token_that_leaves_the_host() {
        let urls = |options| -> Vec<_> {
            let entries = super::parse("web\n[::1]:1\nhttp://db:2", &options).unwrap();
            assert_eq!(entries[0].address, "web:9742");
            entries.into_iter().map(|entry| entry.url).collect()
        };
        let token = ClientOptions { token: Some("token".into()), ..ClientOptions::default() };
        assert_eq!(urls(token), ["https://web:9742", "http://[::1]:1", "http://db:2"]);
        let trusting = ClientOptions { ca_file: Some("ca".into()), ..ClientOptions::default() };
        assert_eq!(urls(trusting), ["https://web:9742", "https://[::1]:1", "http://db:2"]);
    }

    #[test]
    fn a_list_as_people_save_it_is_the_same() {
        let clean = parse("http://a:9742\nweb http://b:1 rack=r1\nhttps://c/x\n").unwrap();
        let names: Vec<_> = clean.iter().map(|entry| entry.name.as_deref()).collect();
        assert_eq!(names, [None, Some("web"), None]);
        assert_eq!(clean[1].labels, [("rack".into(), "r1".into())]);
        let messy = "# ours\r\n a \r\n\r\nweb,\tb:1/metrics rack=r1 # new\r\nA:9742\rHTTPS://c/x/";
        assert_eq!(parse(messy).unwrap(), clean);
    }

    #[test]
    fn a_mistake_is_named_by_its_line() {
        for bad in ["a:1 b:2", "a:port", "ftp://a", "rack=1", "one two three four"] {
            let error = parse(&format!("ok:1\r\n{bad}")).unwrap_err();
            assert_eq!(error.to_string(), "line 2", "{bad}");
        }
        assert!(parse("# nothing\n").is_err());
    }
}
