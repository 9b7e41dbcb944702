//! Turns a stream of entries into a [`Census`], without keeping the entries.

use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use foldhash::HashMap;

use super::piles::{Amount, Piles};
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
    /// With a fingerprint of the destination.
    sources: Piles<Address, u32>,
    destinations: Piles<Service, ()>,
    pools: HashMap<(Address, Service, u16), Pool>,
    /// For each of the [`Timeouts`], how many entries have so many seconds left.
    timers: [Vec<u32>; 4],
}

/// IPv4 is mapped into IPv6.
type Address = [u8; 16];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Service {
    address: Address,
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

/// The few with the most entries, largest first, and how many there were in all.
struct Ranking<K> {
    best: Vec<(K, Amount)>,
    distinct: u64,
}

impl<K: Ord> Ranking<K> {
    fn of(all: impl IntoIterator<Item = (K, Amount)>) -> Self {
        let mut ranking = Self { best: Vec::new(), distinct: 0 };
        all.into_iter().for_each(|(key, amount)| ranking.offer(key, amount));
        ranking
    }

    fn offer(&mut self, key: K, amount: Amount) {
        self.distinct += 1;
        let is_ahead = |(known, its): &(K, Amount)| {
            (Reverse(its.entries), known) < (Reverse(amount.entries), &key)
        };
        if !self.best.get(LISTED - 1).is_some_and(is_ahead) {
            let place = self.best.partition_point(is_ahead);
            self.best.insert(place, (key, amount));
            self.best.truncate(LISTED);
        }
    }

    fn groups(self, name: impl Fn(K) -> String) -> Vec<Group> {
        let group = |(key, amount): (K, Amount)| Group {
            name: name(key),
            entries: amount.entries.into(),
            closed: amount.closed.into(),
        };
        self.best.into_iter().map(group).collect()
    }
}

impl Service {
    fn fingerprint(self) -> u32 {
        foldhash::quality::FixedState::default().hash_one(self) as u32
    }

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
        let service = |address, port| Service { address: pack(address), port, protocol };
        let destination = service(original.destination, original.destination_port);
        self.destinations.add(destination, (), one);
        self.sources.add(pack(original.source), destination.fingerprint(), one);

        let port = reply.destination_port;
        let remapped = port != original.source_port;
        if port != 0 && (remapped || reply.destination != original.source) {
            let key = (pack(reply.destination), service(reply.source, reply.source_port), zone);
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
        let (mut sources, mut destinations) = (Ranking::of([]), Ranking::of([]));
        self.destinations.sum((), |service, amount, _| destinations.offer(service, amount));
        let busiest = destinations.best.first().map(|(service, _)| *service);
        let mut its_clients = Vec::new();
        self.sources.sum(busiest.unwrap_or_default().fingerprint(), |address, amount, ports| {
            sources.offer(address, amount);
            its_clients.extend((ports > 0).then_some(ports));
        });
        let pools = Ranking::of(self.pools.iter().map(|(key, pool)| (*key, pool.amount)));
        let nat = pools.best.into_iter().map(|(key @ (address, to, zone), _)| {
            let pool = self.pools[&key];
            NatPool {
                address: unpack(address),
                destination: to.name(),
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
            states: Ranking::of(states).groups(|name| name),
            zones: Ranking::of(self.zones).groups(|zone| zone.to_string()),
            distinct_sources: sources.distinct,
            distinct_destinations: destinations.distinct,
            sources: sources.groups(|address| unpack(address).to_string()),
            destinations: destinations.groups(Service::name),
            crowd: busiest.map(|service| crowd(&its_clients, service.name())),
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

fn crowd(clients: &[u32], destination: String) -> Crowd {
    let ports = clients.iter().map(|&ports| u64::from(ports));
    // A health check that connects now and then would spoil the average.
    let least = ports.clone().max().unwrap_or(0) / 10;
    let main = ports.filter(|&ports| ports >= least);
    Crowd { destination, clients: main.clone().count() as u64, entries: main.sum() }
}

fn state_name((protocol, state, unreplied): (u8, Option<TcpState>, bool)) -> String {
    let protocol = protocol_name(protocol);
    match state {
        Some(state) => format!("{protocol} {}", state.name()),
        None if unreplied => format!("{protocol} UNREPLIED"),
        None => protocol.into_owned(),
    }
}

fn pack(address: IpAddr) -> Address {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

fn unpack(address: Address) -> IpAddr {
    Ipv6Addr::from(address).to_canonical()
}
