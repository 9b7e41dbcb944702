//! Live capture from one device, through a ring that the kernel fills.

mod ring;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

use crate::netns::NetnsHandle;
pub use ring::Captured;
use ring::Ring;

/// The kernel hands over a block that is not full only when its timer fires.
const LAST_BLOCK: Duration = Duration::from_secs(2);

/// A capture of one device. It changes nothing: the device is not made promiscuous.
pub struct Tap {
    ring: Ring,
    /// Frames start with an Ethernet header, and otherwise with IP.
    pub ethernet: bool,
    loopback: bool,
    queued: u64,
    read: u64,
    dropped: u64,
}

impl Tap {
    /// Starts capturing the first `snap_len` bytes of every packet, in both directions.
    pub fn open(netns: &NetnsHandle, device: &str, snap_len: u32) -> Result<Self> {
        netns.run(|| Self::open_here(device, snap_len)).context("cannot enter the namespace")?
    }

    fn open_here(device: &str, snap_len: u32) -> Result<Self> {
        let probe = packet_socket(SocketType::RAW)?;
        let index = match netdevice::name_to_index(&probe, device) {
            Ok(index) => index,
            _ => bail!("there is no device {device}"),
        };
        let hardware = ring::hardware_type(&probe, index)?;
        let loopback = hardware == libc::ARPHRD_LOOPBACK;
        let ethernet = loopback || hardware == libc::ARPHRD_ETHER;
        let socket = if ethernet { probe } else { packet_socket(SocketType::DGRAM)? };
        let ring = Ring::start(socket, index, snap_len).context("cannot set up a packet ring")?;
        Ok(Self { ring, ethernet, loopback, queued: 0, read: 0, dropped: 0 })
    }

    /// Hands over the packets that are ready, at most one ring's worth.
    pub fn drain(&mut self, mut visit: impl FnMut(Captured) -> Result<()>) -> Result<()> {
        self.ring.drain(|packet| {
            self.read += 1;
            // Loopback shows each packet going out and again coming in.
            if self.loopback && packet.outgoing { Ok(()) } else { visit(packet) }
        })
    }

    /// Takes no more packets. Those already taken are still to be had from [`Tap::finish`].
    pub fn stop(&mut self) -> io::Result<()> {
        self.ring.set_snap_len(0)
    }

    /// After [`Tap::stop`], hands over the last packets and returns how many found no room.
    pub fn finish(mut self, mut visit: impl FnMut(Captured) -> Result<()>) -> Result<u64> {
        let began = Instant::now();
        loop {
            self.drain(&mut visit)?;
            let (queued, dropped) = self.ring.take_counts()?;
            (self.queued, self.dropped) = (self.queued + queued, self.dropped + dropped);
            if self.read >= self.queued || began.elapsed() > LAST_BLOCK {
                return Ok(self.dropped + self.queued.saturating_sub(self.read));
            }
            wait([&self], Duration::from_millis(10))?;
        }
    }
}

/// Sleeps until one of the taps has packets, or for `timeout`.
pub fn wait<'a>(taps: impl IntoIterator<Item = &'a Tap>, timeout: Duration) -> io::Result<()> {
    let sockets: Vec<_> = taps.into_iter().map(|tap| tap.ring.socket.as_fd()).collect();
    let mut polled: Vec<_> = sockets.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
    match poll(&mut polled, Timespec::try_from(timeout).ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    // A device that goes down leaves an error, which would end every later wait at once.
    for (socket, _) in
        sockets.iter().zip(&polled).filter(|(_, it)| it.revents().contains(PollFlags::ERR))
    {
        let _ = rustix::net::sockopt::socket_error(socket);
    }
    Ok(())
}

/// With no protocol, it receives nothing until it is bound to one.
fn packet_socket(kind: SocketType) -> Result<OwnedFd> {
    match socket_with(AddressFamily::PACKET, kind, SocketFlags::CLOEXEC, None) {
        Err(Errno::PERM) => bail!("capturing needs root, or CAP_NET_RAW"),
        other => other.context("cannot open a packet socket"),
    }
}
