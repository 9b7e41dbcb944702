//! The two netfilter requests that no tool makes for us: filling conntrack, and holding packets.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvFlags, SocketFlags, SocketType, netlink, recv, socket_with, sockopt,
};

use crate::netns::sysctl_path;
use crate::wait::unless_stopped;
use crate::{Netns, Unsupported};

const NLMSG_ERROR: u16 = 2;
const NLM_F_REQUEST: u16 = 1;
const NLM_F_CREATE: u16 = 0x400;
const NESTED: u16 = 0x8000;
const NFPROTO_IPV4: u8 = 2;

/// About 350 MB of kernel memory.
const LARGEST_TABLE: u32 = 1 << 20;

struct Socket(OwnedFd);

impl Socket {
    fn open(netns: &Netns) -> Result<Self> {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::NETFILTER));
        let open = || Ok(socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?);
        let socket = netns.enter(open)?;
        sockopt::set_socket_recv_buffer_size_force(&socket, 8 << 20)?;
        Ok(Self(socket))
    }

    /// The kernel handles requests during the write, and answers only those that fail.
    fn request(&self, messages: &[u8]) -> Result<()> {
        rustix::io::write(&self.0, messages)?;
        let mut head = [0; 20];
        loop {
            match recv(&self.0, &mut head[..], RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => return Ok(()),
                received => received?,
            };
            if head[4..6] == NLMSG_ERROR.to_ne_bytes() {
                let code = i32::from_ne_bytes([head[16], head[17], head[18], head[19]]);
                bail!(std::io::Error::from_raw_os_error(-code));
            }
        }
    }
}

fn message(kind: u16, flags: u16, attributes: &[u8]) -> Vec<u8> {
    let length = 20 + attributes.len() as u32;
    [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &(NLM_F_REQUEST | flags).to_ne_bytes(),
        &[0; 8],
        &[NFPROTO_IPV4, 0, 0, 0],
        attributes,
    ]
    .concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let padding = &[0; 3][..length.next_multiple_of(4) - length];
    [&(length as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value, padding].concat()
}

fn nest(kind: u16, members: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &members.concat())
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entries {
    /// Connections in use, which the kernel never evicts.
    Assured,
    Unanswered,
}

/// One namespace's conntrack table. The limit is the host's, but each namespace may reach it.
pub(crate) struct Conntrack {
    netns: Netns,
    socket: Socket,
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
        Ok(Self { netns: netns.clone(), socket: Socket::open(netns)?, limit, made: 0 })
    }

    pub fn room(&self) -> Result<u32> {
        Ok(self.limit.saturating_sub(setting(&self.netns, "net.netfilter.nf_conntrack_count")?))
    }

    pub fn fill(&mut self, entries: Entries) -> Result<()> {
        const BATCH: u32 = 512;
        // Built once and patched, because this loop is most of the fault's run time.
        let marker = 0xa5a5_a5a5_u32.to_be_bytes();
        let template = new_entry(marker, entries);
        let slots: Vec<_> =
            (0..template.len()).filter(|&at| template[at..].starts_with(&marker)).collect();
        let mut left = self.room()?;
        while left > 0 {
            let count = left.min(BATCH);
            let mut batch = template.repeat(count as usize);
            for entry in batch.chunks_mut(template.len()) {
                self.made += 1;
                let client = (0x6440_0000 + self.made).to_be_bytes();
                slots.iter().for_each(|&at| entry[at..at + 4].copy_from_slice(&client));
            }
            self.socket.request(&batch).context("cannot add conntrack entries")?;
            unless_stopped()?;
            left -= count;
        }
        Ok(())
    }
}

fn setting(netns: &Netns, key: &str) -> Result<u32> {
    Ok(netns.read(sysctl_path(key))?.trim().parse()?)
}

/// A UDP flow from `client` to a name server. The numbers are those of nfnetlink_conntrack.h.
fn new_entry(client: [u8; 4], entries: Entries) -> Vec<u8> {
    const CT_NEW: u16 = 1 << 8;
    const SEEN_REPLY_AND_ASSURED: u32 = 0b110;
    const CONFIRMED: u32 = 0b1000;
    const ONE_DAY: u32 = 86_400;
    let tuple = |kind, from: ([u8; 4], u16), to: ([u8; 4], u16)| {
        let addresses = [attribute(1, &from.0), attribute(2, &to.0)];
        let ports = [from.1, to.1].map(u16::to_be_bytes);
        let udp = [attribute(1, &[17]), attribute(2, &ports[0]), attribute(3, &ports[1])];
        nest(kind, &[nest(1, &addresses), nest(2, &udp)])
    };
    let (client, server) = ((client, 40_000), ([192, 0, 2, 53], 53));
    let status = CONFIRMED | if entries == Entries::Assured { SEEN_REPLY_AND_ASSURED } else { 0 };
    let attributes = [
        tuple(1, client, server),
        tuple(2, server, client),
        attribute(3, &status.to_be_bytes()),
        attribute(7, &ONE_DAY.to_be_bytes()),
    ];
    message(CT_NEW, NLM_F_CREATE, &attributes.concat())
}

/// Netfilter's queue 0, where packets wait until they are released.
pub(crate) struct Queue(Socket);

impl Queue {
    pub fn bind(netns: &Netns) -> Result<Self> {
        const CONFIG: u16 = 3 << 8 | 2;
        const BIND: [u8; 4] = [1, 0, 0, 0];
        const COPY_NO_PAYLOAD: [u8; 5] = [0, 0, 0, 0, 1];
        let socket = Socket::open(netns)?;
        let settings = [attribute(1, &BIND), attribute(2, &COPY_NO_PAYLOAD)].concat();
        socket.request(&message(CONFIG, 0, &settings)).context("cannot bind a netfilter queue")?;
        Ok(Self(socket))
    }

    /// Lets the first `count` packets go on, in the order in which they came.
    pub fn release(&self, count: u32) -> Result<()> {
        const VERDICT_BATCH: u16 = 3 << 8 | 3;
        const ACCEPT: u32 = 1;
        let verdict = [ACCEPT, count].map(u32::to_be_bytes).concat();
        let request = message(VERDICT_BATCH, 0, &attribute(2, &verdict));
        self.0.request(&request).context("cannot release queued packets")
    }
}
