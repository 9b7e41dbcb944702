//! One rank of a halo exchange.

use std::io;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::Shared;
use super::session::{Session, lock};
use super::third_party::confirm;
use crate::limits::{MOST_STEPS, SHORTEST_STEP};
use crate::net::{self, GiveUp};
use crate::resends::{ResendMeter, info, timer};
use crate::wire::{HaloOrder, Purpose, RankLog, Target, Unconfirmed};

pub(super) const MOST_NEIGHBOURS: usize = 4;
/// One packet on any path.
const MESSAGE: usize = 1024;
const TIME_TO_MEET: Duration = Duration::from_secs(15);
const GRACE: Duration = Duration::from_secs(4);

struct Channel {
    stream: TcpStream,
    meter: ResendMeter,
}

impl Channel {
    fn new(stream: TcpStream) -> Self {
        Self { meter: ResendMeter::after_handshake(&stream), stream }
    }

    fn send(&mut self, bytes: &[u8], give_up: GiveUp) -> io::Result<()> {
        self.meter.wrote(bytes.len());
        net::send(&self.stream, bytes, give_up)
    }

    fn newly_lost(&mut self) -> u32 {
        self.meter.take(&info(&self.stream)).data
    }
}

pub(super) fn run(
    shared: &Shared,
    session: &Session,
    order: &HaloOrder,
    stop: GiveUp,
) -> Result<RankLog> {
    ensure!((1..=MOST_NEIGHBOURS).contains(&order.neighbours.len()), "no such grid");
    let too_late = net::after(TIME_TO_MEET);
    let not_met = || too_late() || stop();
    let dialled =
        net::in_parallel(&order.neighbours, |&target| dial(shared, order.own, target, &not_met))?;
    let mut outgoing = dialled.into_iter().collect::<Result<Vec<_>>>()?;
    while lock(&session.neighbours).len() < outgoing.len() {
        ensure!(!not_met(), "a neighbour never connected");
        std::thread::sleep(Duration::from_millis(2));
    }
    let mut incoming: Vec<_> = lock(&session.neighbours).drain(..).map(Channel::new).collect();
    for _ in 0..order.warm_up {
        exchange(&mut outgoing, &mut incoming, &not_met)
            .map_err(|error| anyhow!("a neighbour dropped out: {error}"))?;
    }
    outgoing.iter_mut().chain(&mut incoming).for_each(|channel| _ = channel.newly_lost());

    let compute = Duration::from_micros(order.compute_us.into()).max(SHORTEST_STEP);
    let (end, stuck) = (Instant::now() + session.time, net::after(session.time + GRACE));
    let mut log = RankLog {
        timer_us: timer(&info(&outgoing[0].stream)).as_micros() as u32,
        ..RankLog::default()
    };
    let mut began = Instant::now();
    // Sleeping stands in for computing, so that the probe takes no CPU from real work.
    while began < end && log.waits_us.len() < MOST_STEPS && net::sleep_until(began + compute, stop)
    {
        let computed = Instant::now();
        // The first rank to reach its end closes, and that ends the others.
        if exchange(&mut outgoing, &mut incoming, &|| stuck() || stop()).is_err() {
            break;
        }
        log.computing_us += (computed - began).as_micros() as u64;
        began = Instant::now();
        log.waits_us.push((began - computed).as_micros() as u32);
    }
    log.lost = outgoing.iter_mut().chain(&mut incoming).map(Channel::newly_lost).sum();
    Ok(log)
}

fn dial(shared: &Shared, rank: u16, target: Target, give_up: GiveUp) -> Result<Channel> {
    let peer = confirm(shared, target, give_up).map_err(|why| match why {
        Unconfirmed::Silent => anyhow!("its neighbour at {} does not answer it", target.address),
        Unconfirmed::Failed(why) => {
            anyhow!("it cannot use its neighbour at {}: {why}", target.address)
        }
    })?;
    let mut channel = Channel::new(net::dial(peer.from, target.address)?);
    channel.send(&peer.opening(Purpose::Halo { rank }), give_up)?;
    Ok(channel)
}

/// As in MPI's synchronous send, a message is done only when its receiver has said so.
fn exchange(outgoing: &mut [Channel], incoming: &mut [Channel], give_up: GiveUp) -> io::Result<()> {
    let mut message = [0; MESSAGE];
    outgoing.iter_mut().try_for_each(|channel| channel.send(&message, give_up))?;
    for channel in incoming {
        net::receive(&channel.stream, &mut message, give_up)?;
        channel.send(&[0], give_up)?;
    }
    outgoing.iter().try_for_each(|channel| net::receive(&channel.stream, &mut [0], give_up))
}
