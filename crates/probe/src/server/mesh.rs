//! One peer's part in a mesh: datagrams and bursts to every other.

use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::net::SendFlags;

use super::Shared;
use super::session::{Session, lock};
use super::third_party::{Confirmed, confirm};
use crate::client::udp;
use crate::limits::{MOST_MESH_BURSTS, MOST_MESH_DATAGRAMS, MOST_PEERS};
use crate::net::{self, GiveUp};
use crate::resends::info;
use crate::wire::{Class, Datagram, MeshOrder, Purpose, Sent};

const SMALL_PAYLOAD: usize = 64;
/// That of a jumbo frame; loopback would allow far more.
const LARGEST_SEGMENT: u32 = 8900;
/// With the opening, it fits into TCP's first window, so it leaves without waiting for an ACK.
const BURST_SEGMENTS: u32 = 7;
const DATAGRAMS_PER_BURST: f64 = 10.0;
const MOST_BURSTS_PER_PAIR: u16 = 2000;
const BURSTS_AT_ONCE: usize = 32;
/// A new source port this often, to sample bonds and equal-cost paths.
const DATAGRAMS_PER_PORT: u64 = 16;
const TIME_TO_RECEIVE_BURST: Duration = Duration::from_secs(5);

struct Route {
    peer: Confirmed,
    sent: Mutex<Sent>,
}

pub(super) fn run(
    shared: &Shared,
    time: Duration,
    order: &MeshOrder,
    stop: GiveUp,
) -> Result<Vec<Sent>> {
    ensure!(order.targets.len() < MOST_PEERS && order.rate > 0 && !time.is_zero(), "no such mesh");
    let (mut routes, mut results) = (Vec::new(), Vec::new());
    let answers = net::in_parallel(&order.targets, |&target| confirm(shared, target, stop))?;
    for (target, answer) in order.targets.iter().zip(answers) {
        let sent = Sent { to: target.index, ..Sent::default() };
        match answer {
            Ok(peer) => routes.push(Route { peer, sent: Mutex::new(sent) }),
            Err(why) => results.push(Sent { unconfirmed: Some(why), ..sent }),
        }
    }
    if !routes.is_empty() {
        let each = f64::from(order.rate) * routes.len() as f64;
        let most_bursts =
            f64::from(MOST_BURSTS_PER_PAIR) * routes.len() as f64 / time.as_secs_f64();
        let burst_rate = (each / DATAGRAMS_PER_BURST).min(most_bursts).min(MOST_MESH_BURSTS);
        let (start, turns) = (Instant::now(), AtomicUsize::new(0));
        let over = || start.elapsed() >= time || stop();
        net::in_parallel(0..=BURSTS_AT_ONCE, |worker| match worker {
            0 => send_datagrams(&routes, order.own, (2.0 * each).min(MOST_MESH_DATAGRAMS), &over),
            _ => loop {
                let turn = turns.fetch_add(1, Ordering::Relaxed);
                let due =
                    start + Duration::from_secs_f64((turn as f64 + fastrand::f64()) / burst_rate);
                if !net::sleep_until(due, &over) {
                    break;
                }
                send_burst(&routes[turn % routes.len()], order.own, (turn / routes.len()) as u16);
            },
        })?;
    }
    results.extend(routes.iter().map(|route| lock(&route.sent).clone()));
    Ok(results)
}

impl Route {
    fn segment(&self) -> u32 {
        self.peer.path.mss.clamp(SMALL_PAYLOAD as u32, LARGEST_SEGMENT)
    }

    /// As large on the wire as a full segment, whose header is longer than UDP's.
    fn full_payload(&self) -> usize {
        self.segment() as usize + if self.peer.path.timestamps { 24 } else { 12 }
    }
}

fn send_datagrams(routes: &[Route], own: u16, rate: f64, over: GiveUp) {
    let mut round: Vec<_> =
        (0..routes.len()).flat_map(|at| [(at, Class::Small), (at, Class::Full)]).collect();
    let mut sockets: Vec<_> = routes.iter().map(|_| None).collect();
    let mut bytes = vec![0; 2 * LARGEST_SEGMENT as usize];
    let mut pacer = net::Pacer::new(rate);
    for sequence in 0.. {
        // A fixed order would let a periodic fault hit the same class or peer every time.
        fastrand::shuffle(&mut round);
        for &(at, class) in &round {
            if !pacer.wait(over) {
                return;
            }
            let (route, target) = (&routes[at], routes[at].peer.target);
            if sequence % DATAGRAMS_PER_PORT == 0 {
                sockets[at] = net::udp_socket(route.peer.from, target.address).ok();
            }
            let length = if class == Class::Small { SMALL_PAYLOAD } else { route.full_payload() };
            let datagram = Datagram { session: target.session, flow: class.flow(own), sequence };
            if let Some(socket) = &sockets[at]
                && let Ok(true) = udp::send(socket, target.address, datagram, &mut bytes[..length])
            {
                let sent = &mut *lock(&route.sent);
                *(if class == Class::Small { &mut sent.small } else { &mut sent.full }) += 1;
            }
        }
    }
}

/// Each burst has a connection of its own, and so a new port and a whole congestion window.
fn send_burst(route: &Route, sender: u16, serial: u16) -> Option<()> {
    let Confirmed { target, from, path } = &route.peer;
    let patience = |base| {
        net::after(Duration::from_millis(base) + 4 * path.min_rtt.min(Duration::from_millis(500)))
    };
    let stream = net::tcp_socket(*from, target.address).ok()?;
    net::connect(&stream, target.address, &patience(200)).ok()?;
    let burst = vec![0; (route.segment() * BURST_SEGMENTS) as usize];
    let opening = route.peer.opening(Purpose::Burst { sender, serial, bytes: burst.len() as u64 });
    let too_slow = patience(450);
    let answered = net::send_with(&stream, &opening, SendFlags::EOR, &too_slow)
        .and_then(|()| net::send(&stream, &burst, &too_slow))
        .and_then(|()| net::receive(&stream, &mut [0], &too_slow));
    if answered.is_err() {
        net::abort_on_close(&stream);
    }
    let info = info(&stream);
    let is_clean =
        info.retransmissions == 0 && info.bytes_sent <= (opening.len() + burst.len()) as u64;
    let mut sent = lock(&route.sent);
    sent.bursts += 1;
    sent.segments += u64::from(info.data_segments_out);
    if !is_clean {
        sent.doubtful.push((serial, info.data_segments_out as u16));
    }
    Some(())
}

/// Notes how many segments came. A lost ACK makes the sender repeat itself, but then both ends
/// count the repeat, so only loss in this direction makes their counts differ.
pub(super) fn receive_burst(
    session: &Session,
    stream: &TcpStream,
    sender: u16,
    serial: u16,
    bytes: u64,
) -> Result<()> {
    let is_sane = usize::from(sender) < MOST_PEERS && serial <= MOST_BURSTS_PER_PAIR;
    ensure!(is_sane && bytes <= (LARGEST_SEGMENT * BURST_SEGMENTS).into(), "no such burst");
    let too_late = net::after(TIME_TO_RECEIVE_BURST);
    let over = || too_late() || session.is_over();
    let ended = net::receive(stream, &mut vec![0; bytes as usize], &over)
        .and_then(|()| net::send(stream, &[0], &over))
        .and_then(|()| net::receive(stream, &mut [0], &over));
    let mut notes = lock(&session.notes);
    let counts = notes.bursts.entry(sender).or_default();
    counts.resize(counts.len().max(usize::from(serial) + 1), 0);
    counts[usize::from(serial)] = info(stream).data_segments_in as u16;
    Ok(ended?)
}
