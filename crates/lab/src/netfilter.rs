//! The two netfilter requests that no tool makes for us: filling conntrack, and holding packets.

use anyhow::{Context, Result, bail};
use dropsleuth_core::census::{TCP, UDP};
use dropsleuth_linux::netlink::{Netlink, Request};
use rustix::net::sockopt;

use crate::netns::sysctl_path;
use crate::wait::unless_stopped;
use crate::{Netns, Unsupported};

/// IPv4, version 0, and queue 0 where that matters.
const HEADER: [u8; 4] = [2, 0, 0, 0];
/// About 300 MB of kernel memory.
const LARGEST_TABLE: u32 = 1 << 20;

type Endpoint = ([u8; 4], u16);

fn open(netns: &Netns) -> Result<Netlink> {
    let socket = netns.enter(|| Ok(Netlink::netfilter()?))?;
    sockopt::set_socket_recv_buffer_size_force(&socket, 8 << 20)?;
    Ok(socket)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entries {
    /// Connections in use, which the kernel never evicts.
    Assured,
    Unanswered,
    /// In TIME_WAIT, from clients that use up all their ports. They are assured too.
    Closed,
}

/// One namespace's conntrack table. The limit is the host's, but each namespace may reach it.
pub(crate) struct Conntrack {
    netns: Netns,
    socket: Netlink,
    limit: u32,
    made: u32,
}

impl Conntrack {
    /// Turns connection tracking on.
    pub fn start(netns: &Netns) -> Result<Self> {
        netns.nft(
            "table ip tracking { chain input { type filter hook input priority 0
             ct state established accept; }; }",
        )?;
        let limit = setting(netns, "net.netfilter.nf_conntrack_max")?;
        if limit == 0 || limit > LARGEST_TABLE {
            bail!(Unsupported(format!(
                "nf_conntrack_max is {limit}, and the lab fills only tables of 1 to \
                 {LARGEST_TABLE} entries"
            )));
        }
        Ok(Self { netns: netns.clone(), socket: open(netns)?, limit, made: 0 })
    }

    pub fn room(&self) -> Result<u32> {
        Ok(self.limit.saturating_sub(setting(&self.netns, "net.netfilter.nf_conntrack_count")?))
    }

    pub fn fill(&mut self, entries: Entries) -> Result<()> {
        const BATCH: u32 = 512;
        const MARKER: Endpoint = ([0xa5; 4], 0xa6a7);
        // Built once and patched, because this loop is most of the fault's run time.
        let template = new_entry(MARKER, entries).encode(0, 0);
        let slots = |marker: &[u8]| -> Vec<_> {
            (0..template.len()).filter(|&at| template[at..].starts_with(marker)).collect()
        };
        let (addresses, ports) = (slots(&MARKER.0), slots(&MARKER.1.to_be_bytes()));
        let mut left = self.room()?;
        while left > 0 {
            let count = left.min(BATCH);
            let mut batch = template.repeat(count as usize - 1);
            for entry in batch.chunks_mut(template.len()) {
                let (address, port) = self.next_client(entries);
                addresses.iter().for_each(|&at| entry[at..at + 4].copy_from_slice(&address));
                ports.iter().for_each(|&at| entry[at..at + 2].copy_from_slice(&port.to_be_bytes()));
            }
            if !batch.is_empty() {
                rustix::io::write(&self.socket, &batch)?;
            }
            // The last one asks for an answer, and speaks for the rest.
            let last = new_entry(self.next_client(entries), entries);
            self.socket.execute(&last).context("cannot add conntrack entries")?;
            unless_stopped()?;
            left -= count;
        }
        Ok(())
    }

    fn next_client(&mut self, entries: Entries) -> Endpoint {
        let ports = if entries == Entries::Closed { 28_232 } else { 1 };
        let (client, port) = (self.made / ports, self.made % ports);
        self.made += 1;
        ((u32::from_be_bytes([100, 64, 0, 1]) + client).to_be_bytes(), 32_768 + port as u16)
    }
}

fn setting(netns: &Netns, key: &str) -> Result<u32> {
    Ok(netns.read(sysctl_path(key))?.trim().parse()?)
}

/// A flow from `client` to a name server: TCP if it is closed, else UDP.
fn new_entry(client: Endpoint, entries: Entries) -> Request {
    const CT_NEW: u16 = 1 << 8;
    const NLM_F_CREATE: u16 = 0x400;
    const ORIGINAL: u16 = 1;
    const REPLY: u16 = 2;
    const STATUS: u16 = 3;
    const TIMEOUT: u16 = 7;
    const SEEN_REPLY_AND_ASSURED: u32 = 0b110;
    const CONFIRMED: u32 = 0b1000;
    const ONE_DAY: u32 = 86_400;
    const TCP_INFO: u16 = 4;
    const TIME_WAIT: u8 = 7;
    let server = ([192, 0, 2, 53], 53);
    let protocol = if entries == Entries::Closed { TCP } else { UDP };
    let status =
        CONFIRMED | if entries == Entries::Unanswered { 0 } else { SEEN_REPLY_AND_ASSURED };
    let entry = Request::new(CT_NEW, &HEADER)
        .flags(NLM_F_CREATE)
        .nested(ORIGINAL, |request| tuple(request, protocol, client, server))
        .nested(REPLY, |request| tuple(request, protocol, server, client))
        .attribute(STATUS, &status.to_be_bytes())
        .attribute(TIMEOUT, &ONE_DAY.to_be_bytes());
    match entries {
        Entries::Closed => {
            entry.nested(TCP_INFO, |info| info.nested(1, |tcp| tcp.attribute(1, &[TIME_WAIT])))
        }
        Entries::Assured | Entries::Unanswered => entry,
    }
}

/// The addresses, then the protocol and ports, numbered as in nfnetlink_conntrack.h.
fn tuple(tuple: Request, number: u8, from: Endpoint, to: Endpoint) -> Request {
    tuple.nested(1, |ip| ip.attribute(1, &from.0).attribute(2, &to.0)).nested(2, |protocol| {
        let protocol = protocol.attribute(1, &[number]);
        protocol.attribute(2, &from.1.to_be_bytes()).attribute(3, &to.1.to_be_bytes())
    })
}

/// Netfilter's queue 0, where packets wait until they are released.
pub(crate) struct Queue(Netlink);

impl Queue {
    pub fn bind(netns: &Netns) -> Result<Self> {
        const CONFIG: u16 = 3 << 8 | 2;
        const BIND: [u8; 4] = [1, 0, 0, 0];
        const COPY_NO_PAYLOAD: [u8; 5] = [0, 0, 0, 0, 1];
        let mut socket = open(netns)?;
        let bind = Request::new(CONFIG, &HEADER).attribute(1, &BIND).attribute(2, &COPY_NO_PAYLOAD);
        socket.execute(&bind).context("cannot bind a netfilter queue")?;
        Ok(Self(socket))
    }

    /// Lets the first `count` packets go on, in the order in which they came.
    pub fn release(&mut self, count: u32) -> Result<()> {
        const VERDICT_BATCH: u16 = 3 << 8 | 3;
        const ACCEPT: u32 = 1;
        let verdict = [ACCEPT, count].map(u32::to_be_bytes).concat();
        let request = Request::new(VERDICT_BATCH, &HEADER).attribute(2, &verdict);
        self.0.execute(&request).context("cannot release queued packets")
    }
}
