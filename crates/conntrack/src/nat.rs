//! Source port allocators for NAT. A port need only be unique towards one destination, so each
//! pair of public address and destination is a pool of its own.

use std::hash::BuildHasher;
use std::ops::RangeInclusive;

use foldhash::HashMap;
use foldhash::quality::FixedState;

const RANDOM_TRIES: u32 = 64;
const LINUX_FIRST_RUN: u32 = 128;
const LINUX_LAST_RUN: u32 = 8;
/// In this many last tries of each run, Linux 6.5 may take a closed connection's port.
const LINUX_LAST_TRIES: u32 = 32;
const PAGE: u32 = u64::BITS;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Allocator {
    /// The next free port after the last one given out. Fails only if none is free.
    Sequential,
    /// Up to 64 ports at random.
    Random,
    /// The connection's own port; else runs of 128, 64, 32, 16 and 8 ports from random starts.
    /// Late in each run it takes the port of a closed TCP connection whose sequence numbers were
    /// lower, which is one in two.
    Linux,
    /// The same before Linux 6.5, which leaves closed connections alone.
    LinuxOld,
    /// Each tenant has a fixed, equal block of one address, and uses it sequentially.
    Blocks,
}

impl Allocator {
    pub const ALL: [Self; 5] =
        [Self::Sequential, Self::Random, Self::Linux, Self::LinuxOld, Self::Blocks];

    pub fn name(self) -> &'static str {
        ["sequential", "random", "linux", "linux-old", "blocks"][self as usize]
    }
}

/// A connection that needs a port. Tenants and destinations are numbered from 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tuple {
    pub tenant: u32,
    pub destination: u32,
    pub port: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Binding {
    pub address: u32,
    pub destination: u32,
    pub port: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shortage {
    /// Every port that this connection may use is taken.
    PortsExhausted,
    /// Ports are free, but the search ended before it met one.
    SearchGaveUp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Allocation {
    /// It may be the binding of a closed connection, which has then lost it.
    pub binding: Result<Binding, Shortage>,
    /// How many ports were tried.
    pub work: u32,
}

/// Bitmaps of 64 ports of one pool.
#[derive(Debug, Clone, Copy, Default)]
struct Page {
    taken: u64,
    closed: u64,
}

/// The ports that one connection may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Block {
    address: u32,
    destination: u32,
    first: u32,
    len: u32,
}

#[derive(Debug, Clone, Copy, Default)]
struct Use {
    taken: u32,
    next: u32,
}

#[derive(Debug)]
pub struct Ports {
    allocator: Allocator,
    addresses: u32,
    first: u32,
    /// The whole range, or one tenant's part of it.
    block_len: u32,
    pages: HashMap<(u32, u32, u32), Page>,
    uses: HashMap<Block, Use>,
    hasher: FixedState,
    random: fastrand::Rng,
}

impl Ports {
    pub fn new(
        allocator: Allocator,
        addresses: u32,
        range: RangeInclusive<u16>,
        tenants: u32,
        seed: u64,
    ) -> Self {
        let addresses = addresses.max(1);
        let sharing = if allocator == Allocator::Blocks { tenants.div_ceil(addresses) } else { 1 };
        Self {
            allocator,
            addresses,
            first: (*range.start()).into(),
            block_len: range.len() as u32 / sharing.max(1),
            pages: HashMap::default(),
            uses: HashMap::default(),
            hasher: FixedState::with_seed(seed),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// The tenant must be below the number given to [`Ports::new`].
    pub fn allocate(&mut self, tuple: Tuple) -> Allocation {
        let block = self.block_of(tuple);
        let Use { taken, next } = self.uses.get(&block).copied().unwrap_or_default();
        let (has_room, mut work) = (taken < block.len, 0);
        let found = match self.allocator {
            _ if block.len == 0 => None,
            Allocator::Sequential | Allocator::Blocks => {
                self.scan(block, next, if has_room { block.len } else { 1 }, 0, &mut work)
            }
            Allocator::Random => (0..RANDOM_TRIES).find_map(|_| {
                let from = self.random.u32(..block.len);
                self.scan(block, from, 1, 0, &mut work)
            }),
            Allocator::Linux => {
                self.search_like_linux(block, tuple.port, LINUX_LAST_TRIES, &mut work)
            }
            Allocator::LinuxOld => self.search_like_linux(block, tuple.port, 0, &mut work),
        };
        let shortage = if has_room { Shortage::SearchGaveUp } else { Shortage::PortsExhausted };
        Allocation { binding: found.map(|offset| self.take(block, offset)).ok_or(shortage), work }
    }

    /// Notes that the binding's TCP connection has ended. It keeps its port.
    pub fn close(&mut self, binding: Binding) {
        let (page, bit) = self.page_of(binding);
        page.closed |= bit & page.taken;
    }

    pub fn release(&mut self, binding: Binding) {
        let (page, bit) = self.page_of(binding);
        let was_taken = page.taken & bit != 0;
        (page.taken, page.closed) = (page.taken & !bit, page.closed & !bit);
        if was_taken {
            let Binding { address, destination, port } = binding;
            let first = u32::from(port) - (u32::from(port) - self.first) % self.block_len;
            let block = Block { address, destination, first, len: self.block_len };
            self.uses.entry(block).or_default().taken -= 1;
        }
    }

    /// A tenant keeps to one address for a destination, even when others have ports to spare.
    fn block_of(&self, Tuple { tenant, destination, .. }: Tuple) -> Block {
        let (address, place) = match self.allocator {
            Allocator::Blocks => (tenant % self.addresses, tenant / self.addresses),
            Allocator::Sequential | Allocator::Random => (tenant % self.addresses, 0),
            Allocator::Linux | Allocator::LinuxOld => {
                (self.hasher.hash_one((tenant, destination)) as u32 % self.addresses, 0)
            }
        };
        Block {
            address,
            destination,
            first: self.first + place * self.block_len,
            len: self.block_len,
        }
    }

    fn search_like_linux(
        &mut self,
        block: Block,
        own: u16,
        last_tries: u32,
        work: &mut u32,
    ) -> Option<u32> {
        let own = u32::from(own).checked_sub(block.first).filter(|&offset| offset < block.len);
        let mut found = own.and_then(|own| self.scan(block, own, 1, 0, work));
        let mut run = LINUX_FIRST_RUN.min(block.len);
        // A run that covered the whole range is not repeated.
        let last_run = if run == block.len { run } else { LINUX_LAST_RUN };
        while found.is_none() && run >= last_run {
            let from = self.random.u32(..block.len);
            let gentle = run.saturating_sub(last_tries);
            found = self.scan(block, from, gentle, 0, work).or_else(|| {
                let lower_numbers = self.random.u64(..);
                self.scan(block, from + gentle, run - gentle, lower_numbers, work)
            });
            run /= 2;
        }
        found
    }

    /// The first usable one of `count` ports from an offset on, wrapping at the block's end. A
    /// closed connection's port is usable if its bit in `yielding` is set.
    fn scan(
        &self,
        block: Block,
        from: u32,
        count: u32,
        yielding: u64,
        work: &mut u32,
    ) -> Option<u32> {
        let mut tried = 0;
        while tried < count {
            let offset = (from + tried) % block.len;
            let port = block.first + offset;
            let key = (block.address, block.destination, port / PAGE);
            let page = self.pages.get(&key).copied().unwrap_or_default();
            let usable = (!page.taken | page.closed & yielding) >> (port % PAGE);
            let reach = (PAGE - port % PAGE).min(block.len - offset).min(count - tried);
            if usable.trailing_zeros() < reach {
                *work += tried + usable.trailing_zeros() + 1;
                return Some(offset + usable.trailing_zeros());
            }
            tried += reach;
        }
        *work += count;
        None
    }

    fn take(&mut self, block: Block, offset: u32) -> Binding {
        let Block { address, destination, first, .. } = block;
        let binding = Binding { address, destination, port: (first + offset) as u16 };
        let (page, bit) = self.page_of(binding);
        let was_free = page.taken & bit == 0;
        (page.taken, page.closed) = (page.taken | bit, page.closed & !bit);
        let usage = self.uses.entry(block).or_default();
        *usage = Use { taken: usage.taken + u32::from(was_free), next: offset + 1 };
        binding
    }

    fn page_of(&mut self, Binding { address, destination, port }: Binding) -> (&mut Page, u64) {
        let page = self.pages.entry((address, destination, u32::from(port) / PAGE)).or_default();
        (page, 1 << (u32::from(port) % PAGE))
    }
}
