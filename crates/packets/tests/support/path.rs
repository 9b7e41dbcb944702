//! A simulated path that knows what it did to every packet.

use std::io::Write;

use dropsleuth_packets::file::{LinkType, Writer};

use super::wire::{Body, Datagram, Sum, Wrap};

/// SplitMix64, so that a seed gives the same path for ever.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % limit
    }

    pub fn percent(&mut self, chance: u64) -> bool {
        chance > 0 && self.below(100) < chance
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize].clone()
    }
}

#[derive(Debug, Clone, Default)]
pub struct Point {
    pub wraps: Vec<Wrap>,
    pub snap_len: Option<usize>,
    pub clock_offset: i64,
    /// Parts per million that its clock gains.
    pub drift: i64,
    /// It records from and to these percentages of the traffic.
    pub window: Option<(u64, u64)>,
    /// Percentage of delivered packets that its capture misses.
    pub misses: u64,
    /// Neighbouring segments are one frame here, by TSO or GRO.
    pub merges: bool,
    /// Every packet is recorded twice, as by `tcpdump -i any`.
    pub twice: bool,
    /// NAT and routers before this point.
    pub translated: bool,
    pub rewrites_ids: bool,
    pub routers: u8,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// This percentage of the packets that carry data.
    Random(u64),
    Corrupt(u64),
    Merged,
    /// Those with a longer payload.
    Above(u32),
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Truth {
    /// By hop.
    pub lost: Vec<u64>,
    pub corrupted: Vec<u64>,
}

pub struct Path<W: Write> {
    pub points: Vec<Point>,
    /// The hop, and what it does to data in either direction.
    pub faults: Vec<(usize, Fault)>,
    pub files: Vec<Writer<W>>,
    pub dice: Dice,
    pub truth: Truth,
    pub now: i64,
    /// The percentage of the traffic that has been sent.
    pub progress: u64,
}

const EPOCH: i64 = 1_700_000_000_000_000_000;

impl<W: Write> Path<W> {
    pub fn new(points: Vec<Point>, faults: Vec<(usize, Fault)>, files: Vec<W>, seed: u64) -> Self {
        let start = |file| {
            let mut writer = Writer::new(file).unwrap();
            writer.interface("eth0", LinkType::ETHERNET, 0).unwrap();
            writer.interface("eth1", LinkType::ETHERNET, 0).unwrap();
            writer
        };
        let truth = Truth { lost: vec![0; points.len() - 1], corrupted: vec![0; points.len() - 1] };
        let files = files.into_iter().map(start).collect();
        Self { points, faults, files, dice: Dice(seed), truth, now: 0, progress: 0 }
    }

    fn records(&self, point: &Point, margin: u64) -> bool {
        point.window.is_none_or(|(from, to)| (from + margin..to - margin).contains(&self.progress))
    }

    /// Sends packets back to back, and returns those that arrive intact.
    pub fn carry(&mut self, packets: &[Datagram], forward: bool) -> Vec<Datagram> {
        let count = self.points.len();
        let way: Vec<usize> =
            (0..count).map(|it| if forward { it } else { count - 1 - it }).collect();
        let watched = self.points.iter().all(|point| self.records(point, 2));
        // Each packet, and whether it has been in a merged frame.
        let mut alive: Vec<(usize, Datagram, bool)> =
            (0..).zip(packets).map(|(at, it)| (at, *it, false)).collect();
        let mut frames: Vec<Vec<Vec<(usize, Datagram)>>> = Vec::new();
        for (step, &point) in way.iter().enumerate() {
            let mut here: Vec<Vec<(usize, Datagram)>> = Vec::new();
            for &(at, packet, _) in &alive {
                match here.last_mut() {
                    Some(frame)
                        if self.points[point].merges
                            && joins(frame, &packet)
                            && !self.dice.percent(30) =>
                    {
                        frame.push((at, packet));
                    }
                    _ => here.push(vec![(at, packet)]),
                }
            }
            let sizes = here.iter().flat_map(|frame| frame.iter().map(|_| frame.len()));
            alive.iter_mut().zip(sizes).for_each(|(packet, size)| packet.2 |= size > 1);
            frames.push(here);
            if let Some(&next) = way.get(step + 1).filter(|_| watched) {
                self.harm(point.min(next), &mut alive);
            }
        }
        alive.retain(|(_, packet, _)| packet.sum != Sum::Wrong);
        let arrived = |frame: &[(usize, Datagram)]| {
            frame.iter().all(|it| alive.iter().any(|other| other.0 == it.0))
        };
        for (&point, here) in way.iter().zip(frames) {
            self.now += 50_000 + self.dice.below(5_000) as i64;
            for frame in here {
                self.now += 2_000;
                if !(arrived(&frame) && self.dice.percent(self.points[point].misses)) {
                    self.record(point, &frame, forward);
                }
            }
        }
        alive.into_iter().map(|(_, packet, _)| packet).collect()
    }

    fn harm(&mut self, hop: usize, alive: &mut Vec<(usize, Datagram, bool)>) {
        for &(_, fault) in self.faults.iter().filter(|(at, _)| *at == hop) {
            alive.retain_mut(|(_, packet, merged)| {
                let exposed = packet.len > 0 && packet.sum != Sum::Wrong;
                let lost = exposed
                    && match fault {
                        Fault::Random(chance) => self.dice.percent(chance),
                        Fault::Merged => *merged,
                        Fault::Above(len) => packet.len > len,
                        Fault::Corrupt(chance) => {
                            if self.dice.percent(chance) {
                                packet.sum = Sum::Wrong;
                                self.truth.corrupted[hop] += 1;
                            }
                            false
                        }
                    };
                self.truth.lost[hop] += u64::from(lost);
                !lost
            });
        }
    }

    fn record(&mut self, index: usize, parts: &[(usize, Datagram)], forward: bool) {
        let point = &self.points[index];
        if !self.records(point, 0) {
            return;
        }
        let mut packet = parts[0].1;
        if parts.len() > 1 {
            (packet.len, packet.sum) = (parts.iter().map(|it| it.1.len).sum(), Sum::Unfinished);
        }
        let all_routers = self.points[self.points.len() - 1].routers;
        packet.ttl -= if forward { point.routers } else { all_routers - point.routers };
        if point.translated {
            let client = if forward { &mut packet.from } else { &mut packet.to };
            *client = (200, client.1.wrapping_mul(7).wrapping_add(client.0.into()));
        }
        if point.rewrites_ids {
            packet.id = Dice(packet.id.into()).below(1 << 16) as u16;
        }
        let frame = packet.frame(&point.wraps);
        let kept = &frame[..point.snap_len.unwrap_or(usize::MAX).min(frame.len())];
        let time = EPOCH + self.now + point.clock_offset + self.now * point.drift / 1_000_000;
        for interface in 0..=u32::from(point.twice) {
            self.files[index]
                .packet(
                    interface,
                    time + 500 * i64::from(interface),
                    frame.len() as u32,
                    kept,
                    None,
                )
                .unwrap();
        }
    }
}

/// GRO's rule: the next bytes, the next identifier, the same headers, and no short segment before.
fn joins(frame: &[(usize, Datagram)], next: &Datagram) -> bool {
    let last = &frame[frame.len() - 1].1;
    let Body::Tcp { seq, ack, flags, stamp, sack } = last.body else { return false };
    next.body == Body::Tcp { seq: seq.wrapping_add(last.len), ack, flags, stamp, sack }
        && next.id == last.id.wrapping_add(1)
        && last.len > 1000
        && [last.sum, next.sum] == [Sum::Right; 2]
}
