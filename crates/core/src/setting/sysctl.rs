//! The only sysctls that a plan may name.

use super::value::Kind;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sysctl {
    pub name: &'static str,
    pub host_wide: bool,
    pub(crate) kind: Kind,
    pub(crate) cost: &'static str,
}

const fn host(name: &'static str, kind: Kind, cost: &'static str) -> Sysctl {
    Sysctl { name, host_wide: true, kind, cost }
}

const fn own(name: &'static str, kind: Kind, cost: &'static str) -> Sysctl {
    Sysctl { name, host_wide: false, kind, cost }
}

const BYTES: Kind = Kind::at_least(4096);
const COUNT: Kind = Kind::at_least(1);
const ON_REQUEST: &str =
    "Host-wide. Sockets that ask for it may hold that much memory; open ones keep their size.";
const BY_DEFAULT: &str = "Host-wide. Every new socket may hold that much memory.";
const BUDGET: &str = "Host-wide. Receiving may keep a CPU from other work for longer.";
const NEIGHBOURS: &str = "Host-wide. About half a kilobyte for each neighbour.";
const FRAGMENTS: &str = "Anybody who sends fragments can tie up that much memory.";
const PAGES: &str = "Host-wide, in pages. Sockets may take that much memory from everything else.";

const KNOWN: &[Sysctl] = &[
    host("net.core.netdev_budget", COUNT, BUDGET),
    host("net.core.netdev_budget_usecs", COUNT, BUDGET),
    host("net.core.netdev_max_backlog", COUNT, "Host-wide. A full backlog adds delay."),
    host("net.core.rmem_default", BYTES, BY_DEFAULT),
    host("net.core.rmem_max", BYTES, ON_REQUEST),
    host("net.core.rps_sock_flow_entries", Kind::at_least(0), "Host-wide. 4 bytes for each entry."),
    host("net.core.wmem_default", BYTES, BY_DEFAULT),
    host("net.core.wmem_max", BYTES, ON_REQUEST),
    host("net.ipv4.neigh.default.gc_thresh1", Kind::at_least(0), NEIGHBOURS),
    host("net.ipv4.neigh.default.gc_thresh2", COUNT, NEIGHBOURS),
    host("net.ipv4.neigh.default.gc_thresh3", COUNT, NEIGHBOURS),
    host("net.ipv4.tcp_mem", Kind::Triple, PAGES),
    host("net.ipv4.udp_mem", Kind::Triple, PAGES),
    host("net.ipv6.neigh.default.gc_thresh1", Kind::at_least(0), NEIGHBOURS),
    host("net.ipv6.neigh.default.gc_thresh2", COUNT, NEIGHBOURS),
    host("net.ipv6.neigh.default.gc_thresh3", COUNT, NEIGHBOURS),
    host("net.netfilter.nf_conntrack_buckets", COUNT, "Host-wide. 8 bytes for each bucket."),
    host("net.netfilter.nf_conntrack_max", COUNT, "Host-wide. About 320 bytes for each entry."),
    own("net.core.somaxconn", COUNT, "Clients may wait longer. Open listeners keep their length."),
    own("net.ipv4.ipfrag_high_thresh", BYTES, FRAGMENTS),
    own("net.ipv4.tcp_max_syn_backlog", COUNT, "About 300 bytes for each half-open connection."),
    own("net.ipv4.tcp_rmem", Kind::Triple, "Each busy connection may hold more memory."),
    own("net.ipv6.ip6frag_high_thresh", BYTES, FRAGMENTS),
    own(
        "net.netfilter.nf_conntrack_tcp_timeout_time_wait",
        COUNT,
        "Late packets of closed connections count as invalid sooner.",
    ),
];

impl Sysctl {
    pub fn named(name: &str) -> Option<&'static Self> {
        KNOWN.iter().find(|known| known.name == name)
    }

    pub(crate) fn names() -> impl Iterator<Item = &'static str> {
        KNOWN.iter().map(|known| known.name)
    }
}
