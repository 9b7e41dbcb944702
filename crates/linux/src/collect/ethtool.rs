//! The ethtool ioctl, which unlike its netlink successor has the drivers' own statistics.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr, slice};

use dropsleuth_core::model::{Channels, Rings};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::netlink::Bytes;

const GET_DRIVER: u32 = 0x03;
const GET_RINGS: u32 = 0x10;
const GET_STRINGS: u32 = 0x1b;
const GET_STATS: u32 = 0x1d;
const GET_SET_SIZE: u32 = 0x37;
const GET_FEATURES: u32 = 0x3a;
const GET_CHANNELS: u32 = 0x3c;
const STRING_LENGTH: usize = 32;
const FEATURE_WORDS: u32 = 4;

/// Room for 65,000 names. Pages that are never written cost nothing.
const REPLY_LENGTH: usize = 2 << 20;
/// At least one page on every architecture.
const GUARD_LENGTH: usize = 256 << 10;

#[derive(Debug, Clone, Copy)]
pub enum StringSet {
    Stats = 1,
    Features = 4,
}

/// The queues that a device uses.
#[derive(Debug, Clone)]
pub struct Queues {
    pub rx: u32,
    pub tx: u32,
    pub channels: Channels,
}

/// Memory for replies, followed by pages that cannot be written.
///
/// Older kernels write as many statistics as the device has at that moment, whatever room the
/// caller made. Should that ever be more than fits, the call fails instead of overwriting memory.
#[derive(Debug)]
pub struct ReplyBuffer(*mut u8);

// SAFETY: the mapping belongs to this value alone and is tied to no thread.
unsafe impl Send for ReplyBuffer {}

impl ReplyBuffer {
    pub fn new() -> io::Result<Self> {
        let length = REPLY_LENGTH + GUARD_LENGTH;
        // SAFETY: a new private mapping at an address of the kernel's choice aliases nothing.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), length, ProtFlags::empty(), MapFlags::PRIVATE)?
        };
        let buffer = Self(start.cast());
        // SAFETY: the range is within the mapping just made.
        unsafe { mm::mprotect(start, REPLY_LENGTH, MprotectFlags::READ | MprotectFlags::WRITE)? };
        // SAFETY: as above, and the advice changes no contents. It only saves memory.
        let _ = unsafe { mm::madvise(start, REPLY_LENGTH, mm::Advice::LinuxNoHugepage) };
        Ok(buffer)
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: that much is mapped, initialised and writable, and `self` is borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.0, REPLY_LENGTH) }
    }
}

impl Drop for ReplyBuffer {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no borrow of it outlives `self`.
        let _ = unsafe { mm::munmap(self.0.cast(), REPLY_LENGTH + GUARD_LENGTH) };
    }
}

/// Questions to one device, through any socket of its namespace.
pub struct Ethtool<'a> {
    pub socket: BorrowedFd<'a>,
    pub device: &'a str,
    pub buffer: &'a mut ReplyBuffer,
}

impl Ethtool<'_> {
    pub fn driver(&mut self) -> io::Result<String> {
        Ok(Bytes(&self.ask(&[GET_DRIVER])?.0[4..4 + STRING_LENGTH]).text().into_owned())
    }

    pub fn rings(&mut self) -> io::Result<Rings> {
        let reply = self.ask(&[GET_RINGS])?;
        let size = |word: usize| reply.u32_at(word * 4).filter(|&size| size != 0);
        Ok(Rings { rx_max: size(1), tx_max: size(4), rx: size(5), tx: size(8) })
    }

    pub fn queues(&mut self) -> io::Result<Queues> {
        let reply = self.ask(&[GET_CHANNELS])?;
        let [combined_max, rx, tx, combined] =
            [4, 5, 6, 8].map(|word| reply.u32_at(word * 4).unwrap_or(0));
        let known = |count| Some(count).filter(|_| combined_max != 0);
        let channels = Channels { combined: known(combined), combined_max: known(combined_max) };
        Ok(Queues { rx: rx.saturating_add(combined), tx: tx.saturating_add(combined), channels })
    }

    /// One bit for each of [`StringSet::Features`], set when it is on.
    pub fn active_features(&mut self) -> io::Result<u128> {
        let reply = self.ask(&[GET_FEATURES, FEATURE_WORDS])?;
        let words = reply.u32_at(4).unwrap_or(0).min(FEATURE_WORDS) as usize;
        let active = |word: usize| u128::from(reply.u32_at(16 + word * 16).unwrap_or(0));
        Ok((0..words).map(|word| active(word) << (32 * word)).sum())
    }

    pub fn count(&mut self, set: StringSet) -> io::Result<usize> {
        let mask = (1u64 << set as u32).to_ne_bytes();
        let [first, second] = [0, 4].map(|at| Bytes(&mask).u32_at(at).unwrap_or(0));
        let reply = self.ask(&[GET_SET_SIZE, 0, first, second, 0])?;
        Ok(reply.u32_at(16).unwrap_or(0) as usize)
    }

    /// Call only for a set that [`Self::count`] found not empty: the kernel warns otherwise.
    pub fn strings(&mut self, set: StringSet) -> io::Result<Vec<String>> {
        let reply = self.ask(&[GET_STRINGS, set as u32, 0])?;
        let count = reply.u32_at(8).unwrap_or(0) as usize;
        let strings = reply.0[12..].chunks_exact(STRING_LENGTH).take(count);
        Ok(strings.map(|string| Bytes(string).text().trim().to_owned()).collect())
    }

    /// The values of [`StringSet::Stats`], with the same caution as for [`Self::strings`].
    pub fn stats(&mut self) -> io::Result<Vec<u64>> {
        let reply = self.ask(&[GET_STATS, 0])?;
        let count = reply.u32_at(4).unwrap_or(0) as usize;
        Ok((0..count).map_while(|at| reply.u64_at(8 + at * 8)).collect())
    }

    /// Sends any request, given as the words of its structure.
    pub fn ask(&mut self, words: &[u32]) -> io::Result<Bytes<'_>> {
        let buffer = self.buffer.bytes();
        for (place, word) in buffer.chunks_exact_mut(4).zip(words) {
            place.copy_from_slice(&word.to_ne_bytes());
        }
        let mut request = libc::ifreq {
            ifr_name: [0; libc::IFNAMSIZ],
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: buffer.as_mut_ptr().cast() },
        };
        let name = self.device.bytes().take(libc::IFNAMSIZ - 1);
        request.ifr_name.iter_mut().zip(name).for_each(|(place, byte)| *place = byte as _);
        // SAFETY: `request` is a valid ifreq. The kernel writes only to it and forwards from the
        // start of `buffer`, where the guard pages stop it.
        if unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) } < 0
        {
            return Err(io::Error::last_os_error());
        }
        Ok(Bytes(buffer))
    }
}
