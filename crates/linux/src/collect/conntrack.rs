//! The size and the counters of a namespace's connection tracking table.

use std::io;
use std::path::Path;

use dropsleuth_core::model::{Conntrack, Counters};
use dropsleuth_core::parse::procfs::StatTable;

use super::gaps::{self, Gaps};
use super::{Module, files, sysctls};
use crate::netlink::{Netlink, Request};

const GET_STATS_CPU: u16 = 0x104;
const GET_STATS: u16 = 0x105;
const HEADER: [u8; 4] = [0; 4];
const GLOBAL_ENTRIES: u16 = 1;
const COUNTERS: [(u16, &str); 9] = [
    (2, "found"),
    (4, "invalid"),
    (8, "insert"),
    (9, "insert_failed"),
    (10, "drop"),
    (11, "early_drop"),
    (12, "error"),
    (14, "clash_resolve"),
    (15, "chaintoolong"),
];

/// How conntrack can be read at present without loading anything.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    NotLoaded,
    ProcOnly,
    Netlink,
}

impl Access {
    pub fn probe() -> Self {
        if !Path::new("/proc/sys/net/netfilter/nf_conntrack_count").exists() {
            Self::NotLoaded
        } else if Module::ConntrackNetlink.is_safe_to_ask() {
            Self::Netlink
        } else {
            Self::ProcOnly
        }
    }
}

/// Reads the table of the calling thread's namespace.
pub fn read(access: Access, gaps: &mut Gaps) -> Option<Conntrack> {
    let failure = match access {
        Access::NotLoaded => return None,
        Access::ProcOnly => None,
        Access::Netlink => match from_netlink() {
            Ok(conntrack) => return Some(conntrack),
            Err(error) => Some(error),
        },
    };
    from_proc(Path::new(files::THREAD_NET)).or_else(|| {
        let needs = failure.map_or_else(|| Module::ConntrackNetlink.advice(), |e| gaps::needs(&e));
        gaps.add("conntrack's drop counters", needs);
        let entries = sysctls::value("net.netfilter.nf_conntrack_count")?.parse().ok();
        Some(Conntrack { entries, ..Conntrack::default() })
    })
}

pub fn from_proc(net: &Path) -> Option<Conntrack> {
    let text = files::read(net.join("stat/nf_conntrack")).ok()?;
    let table = StatTable::from_text(&text)?;
    let stats = table.conntrack_stats("/proc/net/stat/nf_conntrack");
    Some(Conntrack { entries: table.get("entries"), stats, census: None })
}

fn from_netlink() -> io::Result<Conntrack> {
    let mut netlink = Netlink::netfilter()?;
    let mut stats = Counters::new("netlink: conntrack statistics");
    netlink.dump_each(&Request::new(GET_STATS_CPU, &HEADER), |cpu| {
        for (kind, value) in cpu.attributes_after(HEADER.len()) {
            if let Some(&(_, name)) = COUNTERS.iter().find(|(known, _)| *known == kind)
                && let Some(value) = value.be32_at(0)
            {
                stats.set(name, stats.get(name).unwrap_or(0) + u64::from(value));
            }
        }
    })?;
    let entries = netlink.get(&Request::new(GET_STATS, &HEADER), |reply| {
        reply.attributes_after(HEADER.len()).get(GLOBAL_ENTRIES)?.be32_at(0)
    })?;
    Ok(Conntrack { entries: entries.map(u64::from), stats, census: None })
}
