//! The list of peers, and a session with each of them.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dropsleuth_core::text::list;
use serde::Serialize;

use crate::client::Session;
use crate::limits::MOST_PEERS;
use crate::wire::Target;
use crate::{Key, net};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Peer {
    pub name: String,
    pub address: SocketAddr,
    /// Its own name, if none was given.
    pub site: String,
}

#[derive(Debug, Clone, Serialize)]
pub struct Unreachable {
    pub name: String,
    pub why: String,
}

/// Reads lines of `NAME ADDR:PORT [SITE]`. A `#` begins a comment.
pub fn parse(text: &str, resolve: impl Fn(&str) -> Result<SocketAddr>) -> Result<Vec<Peer>> {
    let mut peers: Vec<Peer> = Vec::new();
    let (mut names, mut addresses) = (HashSet::new(), HashSet::new());
    let text = text.replace("\r\n", "\n");
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let words: Vec<_> =
            line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
        let mut add = || {
            let (name, address, site) = match words[..] {
                [] => return Ok(()),
                [name, address] => (name, address, name),
                [name, address, site] => (name, address, site),
                _ => bail!("write NAME ADDR:PORT, and a SITE of one word if you like"),
            };
            ensure!(peers.len() < MOST_PEERS, "there may be {MOST_PEERS} peers at most");
            ensure!(names.insert(name), "the name {name} is taken by an earlier line");
            let address = resolve(address)?;
            ensure!(addresses.insert(address), "{address} is on an earlier line too");
            let known =
                peers.iter().map(|peer| &*peer.site).find(|known| known.eq_ignore_ascii_case(site));
            let site = known.unwrap_or(site).to_owned();
            peers.push(Peer { name: name.to_owned(), address, site });
            Ok(())
        };
        add().with_context(|| format!("line {}", index + 1))?;
    }
    ensure!(
        peers.len() >= 2,
        "it needs two peers or more, one \"NAME ADDR:PORT [SITE]\" on each line"
    );
    Ok(peers)
}

/// The peers that answer and trust the caller.
pub struct Party {
    pub(crate) members: Vec<Member>,
    pub(crate) unreachable: Vec<Unreachable>,
}

pub(crate) struct Member {
    pub peer: Peer,
    pub session: Session,
}

impl Party {
    pub fn gather(peers: &[Peer], key: &Key, time: Duration) -> Result<Self> {
        let opened = net::in_parallel(peers, |peer| {
            let session = Session::open(peer.address, Some(key), time, None)?;
            session.trust.lack().map_or(Ok(session), |lack| bail!(lack))
        })?;
        let mut party = Self { members: Vec::new(), unreachable: Vec::new() };
        for (peer, opened) in peers.iter().zip(opened) {
            match opened {
                Ok(session) => party.members.push(Member { peer: peer.clone(), session }),
                Err(error) => party.unreachable.push(Unreachable::new(peer, &error)),
            }
        }
        ensure_two(party.members.len(), &party.unreachable)?;
        Ok(party)
    }

    pub(crate) fn target(&self, index: usize) -> Target {
        let Member { peer, session } = &self.members[index];
        Target { index: index as u16, address: peer.address, session: session.id }
    }
}

impl Unreachable {
    pub(crate) fn new(peer: &Peer, error: &anyhow::Error) -> Self {
        Self { name: peer.name.clone(), why: format!("{error:#}") }
    }
}

pub(crate) fn ensure_two(usable: usize, unreachable: &[Unreachable]) -> Result<()> {
    let reasons = unreachable.iter().map(|peer| format!("{} ({})", peer.name, peer.why));
    ensure!(usable >= 2, "fewer than two peers can take part; unreachable: {}", list(reasons, 5));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<Peer>> {
        parse(text, |address| Ok(address.parse()?))
    }

    #[test]
    fn a_list_as_people_save_it_reads_like_a_clean_one() {
        let clean = read("a 10.0.0.1:7 syd\nb [fd00::2]:7 syd\nc 10.0.0.3:7\n").unwrap();
        let sites: Vec<_> = clean.iter().map(|peer| &peer.site).collect();
        assert_eq!(sites, ["syd", "syd", "c"]);
        let untidy = "# peers\r\n\r\n a\t10.0.0.1:7  syd \r\nb [fd00::2]:7 SYD\rc 10.0.0.3:7 # new";
        assert_eq!(read(untidy).unwrap(), clean);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let cases = [
            ("a 10.0.0.1:7\n\nb", "line 3: write NAME"),
            ("a 10.0.0.1:7\na 10.0.0.2:7", "line 2: the name a"),
            ("a 10.0.0.1:7\r\nb 10.0.0.1:7", "line 2: 10.0.0.1:7 is on"),
            ("a 10.0.0.1:7", "two peers"),
        ];
        for (text, words) in cases {
            let message = format!("{:#}", read(text).unwrap_err());
            assert!(message.contains(words), "{message}");
        }
    }
}
