//! Turns a stream of entries into a [`Census`], without keeping the entries.

use std::cmp::Reverse;
use std::hash::Hash;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use foldhash::HashMap;

use super::{Entry, TCP, TcpState, UDP, protocol_name};
use crate::model::{Census, Crowd, Group, NatPool, RangeFrom};

const LISTED: usize = 10;
const DEFAULT_NAT_RANGE: u64 = 65_536 - 1024;
/// Rates are averages over this many seconds.
const RECENT_S: u32 = 5;
/// Longer timers are not those of short connections.
const LONGEST_TIMER_S: u32 = 3600;

/// How long entries are kept, in seconds. Where it is not known, the youngest entry tells.
#[derive(Debug, Clone, Copy, Default)]
pub struct Timeouts {
    pub time_wait: Option<u32>,
    pub close: Option<u32>,
    pub syn_sent: Option<u32>,
    pub udp: Option<u32>,
}

#[derive(Debug, Default)]
pub struct Count {
    all: Amount,
    states: HashMap<(u8, Option<TcpState>, bool), Amount>,
    zones: HashMap<u16, Amount>,
    addresses: Numbering<[u8; 16]>,
    services: Numbering<Service>,
    /// By the numbers of the source and the destination.
    pairs: HashMap<(u32, u32), Amount>,
    pools: HashMap<(u32, u32, u16), Pool>,
    /// For each of the [`Timeouts`], how many entries have so many seconds left.
    timers: [Vec<u32>; 4],
}

#[derive(Debug, Clone, Copy, Default)]
struct Amount {
    entries: u32,
    closed: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Service {
    address: [u8; 16],
    port: u16,
    protocol: u8,
}

#[derive(Debug, Clone, Copy)]
struct Pool {
    amount: Amount,
    remapped: u32,
    lowest: u16,
    highest: u16,
}

/// Small numbers for large keys, in the order of first sight.
#[derive(Debug, Default)]
struct Numbering<K>(HashMap<K, u32>);

impl<K: Hash + Eq + Copy> Numbering<K> {
    fn number(&mut self, key: K) -> u32 {
        let next = self.0.len() as u32;
        *self.0.entry(key).or_insert(next)
    }

    fn into_keys(self) -> Vec<K>
    where
        K: Default,
    {
        let mut keys = vec![K::default(); self.0.len()];
        self.0.into_iter().for_each(|(key, number)| keys[number as usize] = key);
        keys
    }
}

impl Amount {
    fn add(&mut self, other: Amount) {
        self.entries = self.entries.saturating_add(other.entries);
        self.closed = self.closed.saturating_add(other.closed);
    }
}

impl Service {
    fn name(self) -> String {
        let (protocol, address) = (protocol_name(self.protocol), unpack(self.address));
        match self.port {
            0 => format!("{protocol} {address}"),
            port => format!("{protocol} {}", SocketAddr::new(address, port)),
        }
    }
}

impl Count {
    pub fn entries(&self) -> u64 {
        self.all.entries.into()
    }

    pub fn add(&mut self, entry: &Entry) {
        let Entry { protocol, state, zone, original, reply, .. } = *entry;
        let one = Amount { entries: 1, closed: state.is_some_and(TcpState::is_closed).into() };
        self.all.add(one);
        let unreplied = state.is_none() && !entry.replied;
        self.states.entry((protocol, state, unreplied)).or_default().add(one);
        self.zones.entry(zone).or_default().add(one);
        let mut service = |address, port| {
            self.services.number(Service { address: pack(address), port, protocol })
        };
        let destination = service(original.destination, original.destination_port);
        let source = self.addresses.number(pack(original.source));
        self.pairs.entry((source, destination)).or_default().add(one);

        let port = reply.destination_port;
        let remapped = port != original.source_port;
        if port != 0 && (remapped || reply.destination != original.source) {
            let address = self.addresses.number(pack(reply.destination));
            let key = (address, service(reply.source, reply.source_port), zone);
            let unused = Pool { amount: Amount::default(), remapped: 0, lowest: port, highest: 0 };
            let pool = self.pools.entry(key).or_insert(unused);
            pool.amount.add(one);
            pool.remapped += u32::from(remapped);
            (pool.lowest, pool.highest) = (pool.lowest.min(port), pool.highest.max(port));
        }
        self.add_timer(entry);
    }

    fn add_timer(&mut self, entry: &Entry) {
        let class = match (entry.protocol, entry.state) {
            (TCP, Some(TcpState::TIME_WAIT)) => 0,
            (TCP, Some(TcpState::CLOSE)) => 1,
            (TCP, Some(TcpState::SYN_SENT)) => 2,
            (UDP, _) if !entry.assured => 3,
            _ => return,
        };
        let Some(left) = entry.timeout_s.filter(|&left| left <= LONGEST_TIMER_S) else { return };
        let timers = &mut self.timers[class];
        timers.resize(timers.len().max(left as usize + 1), 0);
        timers[left as usize] += 1;
    }

    pub fn finish(self, origin: impl Into<String>, timeouts: Timeouts) -> Census {
        let (new_per_s, expiring_per_s) = self.rates(timeouts).unzip();
        let (addresses, services) = (self.addresses.into_keys(), self.services.into_keys());
        let mut sources = vec![Amount::default(); addresses.len()];
        let mut destinations = vec![Amount::default(); services.len()];
        for (&(source, destination), &amount) in &self.pairs {
            sources[source as usize].add(amount);
            destinations[destination as usize].add(amount);
        }
        let distinct = |all: &[Amount]| all.iter().filter(|one| one.entries > 0).count() as u64;
        let numbered = |all: &[Amount]| largest(all.iter().copied().enumerate(), |&at| at);
        let busiest = numbered(&destinations);
        let pools = self.pools.iter().map(|(key, pool)| (*key, pool.amount));
        let nat = largest(pools, |&key| key).into_iter().map(|(key @ (address, to, zone), _)| {
            let pool = self.pools[&key];
            NatPool {
                address: unpack(addresses[address as usize]),
                destination: services[to as usize].name(),
                zone,
                ports: pool.amount.entries.into(),
                closed: pool.amount.closed.into(),
                lowest_port: pool.lowest,
                highest_port: pool.highest,
                remapped: pool.remapped.into(),
                range: DEFAULT_NAT_RANGE,
                range_from: RangeFrom::Default,
            }
        });
        let states = self.states.into_iter().map(|(key, amount)| (state_name(key), amount));
        Census {
            origin: origin.into(),
            counted: self.all.entries.into(),
            closed: self.all.closed.into(),
            states: groups(largest(states, String::clone), |name| name),
            zones: groups(largest(self.zones, |&zone| zone), |zone| zone.to_string()),
            sources: groups(numbered(&sources), |at| unpack(addresses[at]).to_string()),
            distinct_sources: distinct(&sources),
            distinct_destinations: distinct(&destinations),
            crowd: busiest.first().map(|&(at, _)| crowd(&self.pairs, at, services[at].name())),
            destinations: groups(busiest, |at| services[at].name()),
            nat: nat.collect(),
            new_per_s,
            expiring_per_s,
            ..Census::default()
        }
    }

    /// Entries a second whose timers have just begun, and whose timers are about to end.
    fn rates(&self, timeouts: Timeouts) -> Option<(f64, f64)> {
        let known = [timeouts.time_wait, timeouts.close, timeouts.syn_sent, timeouts.udp];
        let classes = self.timers.iter().zip(known).filter(|(timers, _)| !timers.is_empty());
        let rates = classes.map(|(timers, timeout)| {
            let timeout = timeout.unwrap_or(timers.len() as u32).max(1);
            let window = RECENT_S.min(timeout);
            let per_second = |from: u32, seconds: u32| {
                let within = timers.iter().skip(from as usize).take(seconds as usize);
                within.map(|&entries| f64::from(entries)).sum::<f64>() / f64::from(window)
            };
            // Seconds are rounded down, so only an entry of this very instant has all of them.
            (per_second(timeout - window, window + 1), per_second(0, window))
        });
        rates.reduce(|sum, next| (sum.0 + next.0, sum.1 + next.1))
    }
}

fn crowd(pairs: &HashMap<(u32, u32), Amount>, to: usize, destination: String) -> Crowd {
    let clients = pairs.iter().filter(|((_, destination), _)| *destination as usize == to);
    let ports = clients.map(|(_, amount)| u64::from(amount.entries));
    // A health check that connects now and then would spoil the average.
    let least = ports.clone().max().unwrap_or(0) / 10;
    let main = ports.filter(|&ports| ports >= least);
    Crowd { destination, clients: main.clone().count() as u64, entries: main.sum() }
}

/// The few with the most entries, without sorting them all.
fn largest<K, O: Ord>(
    all: impl IntoIterator<Item = (K, Amount)>,
    tie_break: impl Fn(&K) -> O,
) -> Vec<(K, Amount)> {
    let rank = |(key, amount): &(K, Amount)| (Reverse(amount.entries), tie_break(key));
    let mut best: Vec<(K, Amount)> = Vec::new();
    for item in all.into_iter().filter(|(_, amount)| amount.entries > 0) {
        if best.get(LISTED - 1).is_none_or(|last| rank(&item) < rank(last)) {
            best.insert(best.partition_point(|known| rank(known) < rank(&item)), item);
            best.truncate(LISTED);
        }
    }
    best
}

fn groups<K>(ranked: Vec<(K, Amount)>, name: impl Fn(K) -> String) -> Vec<Group> {
    let group = |(key, amount): (K, Amount)| Group {
        name: name(key),
        entries: amount.entries.into(),
        closed: amount.closed.into(),
    };
    ranked.into_iter().map(group).collect()
}

fn state_name((protocol, state, unreplied): (u8, Option<TcpState>, bool)) -> String {
    let protocol = protocol_name(protocol);
    match state {
        Some(state) => format!("{protocol} {}", state.name()),
        None if unreplied => format!("{protocol} UNREPLIED"),
        None => protocol.into_owned(),
    }
}

fn pack(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

fn unpack(address: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(address).to_canonical()
}
