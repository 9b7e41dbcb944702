//! A `TPACKET_V3` receive ring.
#![allow(unsafe_code)]

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use libc::{c_int, sockaddr_ll, tpacket_block_desc, tpacket_hdr_v1, tpacket3_hdr};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// Each holds the largest GSO frame. A block is handed over when it is full or its timer fires,
/// so there are enough of them for a reader that is kept from the CPU for seconds.
const BLOCK: usize = 128 << 10;
const BLOCKS: usize = 256;
const BLOCK_TIMER_MS: u32 = 20;
const BLOCK_HEADER: usize = offset_of!(tpacket_block_desc, hdr);

pub struct Captured<'a> {
    /// Nanoseconds since 1970.
    pub time: i64,
    pub wire_len: u32,
    pub outgoing: bool,
    pub data: &'a [u8],
}

pub struct Ring {
    pub socket: OwnedFd,
    memory: *mut u8,
    next: usize,
}

// SAFETY: the mapping belongs to this value alone and is not tied to a thread.
unsafe impl Send for Ring {}

impl Ring {
    pub fn start(socket: OwnedFd, device: u32, snap_len: u32) -> io::Result<Self> {
        let version = libc::tpacket_versions::TPACKET_V3 as c_int;
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_VERSION, &version)?;
        let request = libc::tpacket_req3 {
            tp_block_size: BLOCK as u32,
            tp_block_nr: BLOCKS as u32,
            tp_frame_size: BLOCK as u32,
            tp_frame_nr: BLOCKS as u32,
            tp_retire_blk_tov: BLOCK_TIMER_MS,
            tp_sizeof_priv: 0,
            tp_feature_req_word: 0,
        };
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_RX_RING, &request)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is touched.
        let memory = unsafe {
            mmap(std::ptr::null_mut(), BLOCK * BLOCKS, access, MapFlags::SHARED, &socket, 0)?
        };
        let ring = Self { socket, memory: memory.cast(), next: 0 };
        ring.set_snap_len(snap_len)?;
        bind(&ring.socket, device, libc::ETH_P_ALL as u16)?;
        Ok(ring)
    }

    /// A filter's verdict is the number of bytes to keep, so 0 refuses every packet.
    pub fn set_snap_len(&self, bytes: u32) -> io::Result<()> {
        let mut keep = libc::sock_filter {
            code: (libc::BPF_RET | libc::BPF_K) as u16,
            jt: 0,
            jf: 0,
            k: bytes,
        };
        let program = libc::sock_fprog { len: 1, filter: &raw mut keep };
        set_option(&self.socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
    }

    pub fn drain(&mut self, mut visit: impl FnMut(Captured) -> Result<()>) -> Result<()> {
        for _ in 0..BLOCKS {
            let start = self.memory.wrapping_add(self.next * BLOCK);
            let status =
                start.wrapping_add(BLOCK_HEADER + offset_of!(tpacket_hdr_v1, block_status));
            // SAFETY: an aligned word inside the mapping, which the kernel also accesses whole.
            let status = unsafe { AtomicU32::from_ptr(status.cast()) };
            if status.load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
                break;
            }
            // SAFETY: the block is inside the mapping, and the kernel leaves it alone until its
            // status is set back below, after the last use of this slice.
            let block = unsafe { std::slice::from_raw_parts(start, BLOCK) };
            let visited = packets(block).try_for_each(&mut visit);
            status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
            self.next = (self.next + 1) % BLOCKS;
            visited?;
        }
        Ok(())
    }

    /// Packets put in the ring and packets that found it full, since the last call.
    pub fn take_counts(&self) -> io::Result<(u64, u64)> {
        let mut counts = libc::tpacket_stats_v3 { tp_packets: 0, tp_drops: 0, tp_freeze_q_cnt: 0 };
        let (fd, mut len) = (self.socket.as_raw_fd(), size_of_val(&counts) as libc::socklen_t);
        // SAFETY: the pointers are to live locals, and `len` is the size of `counts`.
        check(unsafe {
            libc::getsockopt(
                fd,
                libc::SOL_PACKET,
                libc::PACKET_STATISTICS,
                (&raw mut counts).cast(),
                &mut len,
            )
        })?;
        Ok((counts.tp_packets.wrapping_sub(counts.tp_drops).into(), counts.tp_drops.into()))
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `start`, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.memory.cast(), BLOCK * BLOCKS) };
    }
}

fn packets(block: &[u8]) -> impl Iterator<Item = Captured<'_>> {
    let word = |at: usize| block.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes);
    let count = word(BLOCK_HEADER + offset_of!(tpacket_hdr_v1, num_pkts)).unwrap_or(0);
    let mut next = word(BLOCK_HEADER + offset_of!(tpacket_hdr_v1, offset_to_first_pkt));
    (0..count).map_while(move |_| {
        let at = next? as usize;
        let field = |offset: usize| word(at + offset);
        next = Some(at as u32 + field(offset_of!(tpacket3_hdr, tp_next_offset))?);
        let frame = block.get(at + offset_of!(tpacket3_hdr, tp_mac)..)?.first_chunk()?;
        let frame = at + usize::from(u16::from_ne_bytes(*frame));
        let address = at + size_of::<tpacket3_hdr>().next_multiple_of(libc::TPACKET_ALIGNMENT);
        Some(Captured {
            time: i64::from(field(offset_of!(tpacket3_hdr, tp_sec))?) * 1_000_000_000
                + i64::from(field(offset_of!(tpacket3_hdr, tp_nsec))?),
            wire_len: field(offset_of!(tpacket3_hdr, tp_len))?,
            outgoing: *block.get(address + offset_of!(sockaddr_ll, sll_pkttype))?
                == libc::PACKET_OUTGOING,
            data: block
                .get(frame..frame + field(offset_of!(tpacket3_hdr, tp_snaplen))? as usize)?,
        })
    })
}

/// The device's `ARPHRD_` type, which a bound socket reports in its own address.
pub fn hardware_type(socket: &OwnedFd, device: u32) -> io::Result<u16> {
    bind(socket, device, 0)?;
    let (mut own, mut len) = (address(0, 0), size_of::<sockaddr_ll>() as libc::socklen_t);
    // SAFETY: the pointers are to live locals, and `len` is the size of `own`.
    check(unsafe { libc::getsockname(socket.as_raw_fd(), (&raw mut own).cast(), &mut len) })?;
    Ok(own.sll_hatype)
}

fn address(device: u32, protocol: u16) -> sockaddr_ll {
    sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: device as c_int,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}

fn bind(socket: &OwnedFd, device: u32, protocol: u16) -> io::Result<()> {
    let (address, len) = (address(device, protocol), size_of::<sockaddr_ll>() as libc::socklen_t);
    // SAFETY: the pointer is to a live local of `len` bytes.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), len) })
}

fn set_option<T>(socket: &OwnedFd, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let (pointer, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the pointer is to `len` live bytes, which the kernel only reads.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, len) })
}

fn check(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
