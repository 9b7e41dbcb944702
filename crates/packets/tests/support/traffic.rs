//! Senders and receivers that talk across a simulated path.

use std::collections::BTreeSet;
use std::io::Write;

use super::path::{Dice, Path};
use super::wire::{ACK, Body, Datagram, MSS, SERVER, SYN, Sum};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Protocol {
    Tcp,
    Udp,
    Ping,
}

#[derive(Debug, Clone)]
pub struct Flow {
    pub protocol: Protocol,
    pub ipv6: bool,
    pub stamps: bool,
    /// The data goes from the first point to the last.
    pub forward: bool,
    client: (u8, u16),
    first_seq: u32,
    ids: [u16; 2],
    open: bool,
    /// In segments: how many were sent, and which of those the receiver lacks.
    sent: u32,
    missing: BTreeSet<u32>,
}

impl Flow {
    pub fn new(protocol: Protocol, number: u32, dice: &mut Dice) -> Self {
        // Half of them wrap their sequence numbers early on.
        let first_seq = if dice.percent(50) {
            u32::MAX - dice.below(200_000) as u32
        } else {
            dice.below(1 << 32) as u32
        };
        Self {
            protocol,
            ipv6: dice.percent(30),
            stamps: dice.percent(70),
            forward: dice.percent(70),
            client: (1 + (number / 60_000 % 90) as u8, 1024 + (number % 60_000) as u16),
            first_seq,
            ids: [dice.below(1 << 16) as u16, dice.below(1 << 16) as u16],
            open: false,
            sent: 0,
            missing: BTreeSet::new(),
        }
    }

    fn packet(&mut self, forward: bool, body: Body, len: u32) -> Datagram {
        let id = &mut self.ids[usize::from(forward)];
        *id = id.wrapping_add(1);

        let (from, to) = if forward { (self.client, SERVER) } else { (SERVER, self.client) };
        Datagram { from, to, ipv6: self.ipv6, id: *id, ttl: 64, body, len, sum: Sum::Right }
    }

    /// One burst and its answers. With `new` of 0, only what must be repeated.
    pub fn round<W: Write>(&mut self, path: &mut Path<W>, new: u32) {
        let (forward, numbers) = (self.forward, self.sent..self.sent + new);
        match self.protocol {
            Protocol::Tcp => self.tcp(path, new),
            Protocol::Udp => {
                let len = |number: u32| 100 + number % 3 * 600;
                let burst: Vec<_> = numbers
                    .map(|number| self.packet(forward, Body::Udp { number }, len(number)))
                    .collect();
                path.carry(&burst, forward);
            }
            Protocol::Ping => {
                for number in numbers.map(|number| number as u16) {
                    let request = self.packet(forward, Body::Echo { number, reply: false }, 56);
                    if !path.carry(&[request], forward).is_empty() {
                        let reply = self.packet(!forward, Body::Echo { number, reply: true }, 56);
                        path.carry(&[reply], !forward);
                    }
                }
            }
        }
        self.sent += new;
    }

    pub fn is_waiting(&self) -> bool {
        !self.missing.is_empty()
    }

    fn tcp<W: Write>(&mut self, path: &mut Path<W>, new: u32) {
        let (forward, ours, theirs) = (self.forward, self.first_seq, self.first_seq ^ 0x5555_5555);
        let stamp = self.stamps.then_some((path.now / 1_000_000) as u32);
        let tcp = |seq, ack, flags, sack| Body::Tcp { seq, ack, flags, stamp, sack };
        if !std::mem::replace(&mut self.open, true) {
            path.carry(
                &[self.packet(forward, tcp(ours.wrapping_sub(1), 0, SYN, None), 0)],
                forward,
            );
            path.carry(
                &[self.packet(!forward, tcp(theirs.wrapping_sub(1), ours, SYN | ACK, None), 0)],
                !forward,
            );
            path.carry(&[self.packet(forward, tcp(ours, theirs, ACK, None), 0)], forward);
        }
        let unit = if self.stamps { MSS - 12 } else { MSS };
        let seq = |number: u32| ours.wrapping_add(number.wrapping_mul(unit));
        let numbers: Vec<u32> =
            self.missing.iter().copied().take(20).chain(self.sent..self.sent + new).collect();
        self.missing.extend(&numbers);
        let burst: Vec<_> = numbers
            .iter()
            .map(|&it| self.packet(forward, tcp(seq(it), theirs, ACK, None), unit))
            .collect();
        let mut acks = Vec::new();
        for arrived in path.carry(&burst, forward) {
            let number = numbers[burst.iter().position(|it| it.id == arrived.id).unwrap()];
            self.missing.remove(&number);
            let next = self.missing.first().copied().unwrap_or(self.sent + new);
            let sack = (number > next).then(|| (seq(number), seq(number + 1)));
            acks.push(self.packet(!forward, tcp(theirs, seq(next), ACK, sack), 0));
        }
        path.carry(&acks, !forward);
    }
}

/// Lets the flows take turns for this many rounds, and then finish their repairs.
pub fn run<W: Write>(path: &mut Path<W>, flows: &mut [Flow], rounds: u64) {
    for round in 0..rounds {
        path.progress = round * 100 / rounds;
        let (flow, burst) = (path.dice.below(flows.len() as u64), 1 + path.dice.below(12));
        flows[flow as usize].round(path, burst as u32);
        path.now += path.dice.pick(&[100_000, 1_000_000, 20_000_000]);
    }
    for flow in flows {
        for _ in 0..6 {
            if flow.is_waiting() {
                path.now += 210_000_000;
                flow.round(path, 0);
            }
        }
    }
}
