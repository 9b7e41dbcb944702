//! `mesh`: every pair of peers measures each direction, and a fit names the faults.

mod fit;
mod scope;
mod verdict;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

pub use self::fit::Fault;
use self::fit::infer;
pub use self::scope::Scope;
use crate::client::out_of_turn;
use crate::net::{self, GiveUp};
use crate::peers::{Member, Party, Peer, Unreachable, ensure_two};
use crate::wire::{Class, MeshOrder, Notes, Reply, Request, Sent, Unconfirmed};

const TIME_TO_ARRIVE: Duration = Duration::from_millis(500);

/// One class of traffic in one direction between two peers, which are named by their positions.
#[derive(Debug, Clone, Copy)]
pub struct Cell {
    pub from: usize,
    pub to: usize,
    pub class: Class,
    /// In packets.
    pub sent: u64,
    pub lost: u64,
    /// Datagrams, or whole bursts: the segments of one do not fail independently.
    pub trials: u64,
    pub failed: u64,
}

#[derive(Debug, Clone)]
pub struct Mesh {
    pub peers: Vec<Peer>,
    pub cells: Vec<Cell>,
    pub unreachable: Vec<Unreachable>,
    /// Live peers of which the first could not get the second's confirmation.
    pub unconfirmed: BTreeMap<(usize, usize), Unconfirmed>,
    /// By peer, the datagrams that its own socket dropped.
    pub socket_drops: Vec<u32>,
}

/// `rate` is datagrams a second of each size for each pair, within the servers' limits.
pub fn run(party: Party, rate: u32, stop: GiveUp) -> Result<Mesh> {
    let sent = net::in_parallel(party.members.iter().enumerate(), |(own, member)| {
        let others = (0..party.members.len()).filter(|&other| other != own);
        let order = MeshOrder {
            own: own as u16,
            targets: others.map(|other| party.target(other)).collect(),
            rate,
        };
        match member.session.order(&Request::Mesh(order), stop)? {
            Reply::Meshed(sent) => Ok(sent),
            _ => Err(out_of_turn()),
        }
    })?;
    let Party { members, mut unreachable } = party;
    let ended =
        net::in_parallel(members.into_iter().zip(sent), |(Member { peer, session }, sent)| {
            session.let_arrive(TIME_TO_ARRIVE);
            (peer, sent.and_then(|sent| Ok((sent, session.finish()?))))
        })?;
    // A peer that died on the way takes its row and its column with it.
    let (mut peers, mut living) = (Vec::new(), Vec::new());
    for (index, (peer, outcome)) in (0..).zip(ended) {
        match outcome {
            Ok((sent, notes)) => {
                peers.push(peer);
                living.push((index, sent, notes));
            }
            Err(error) => unreachable.push(Unreachable::new(&peer, &error)),
        }
    }
    ensure_two(peers.len(), &unreachable)?;
    let socket_drops = living.iter().map(|(_, _, notes)| notes.socket_drops).collect();
    let mut mesh =
        Mesh { peers, cells: Vec::new(), unreachable, unconfirmed: BTreeMap::new(), socket_drops };
    for (from, (sender, sent, _)) in living.iter().enumerate() {
        for sent in sent {
            let Ok(to) = living.binary_search_by_key(&sent.to, |(index, ..)| *index) else {
                continue;
            };
            match &sent.unconfirmed {
                Some(why) => _ = mesh.unconfirmed.insert((from, to), why.clone()),
                None => mesh.cells.extend(cells((from, to), *sender, sent, &living[to].2)),
            }
        }
    }
    mesh.cells.retain(|cell| cell.sent > 0);
    Ok(mesh)
}

fn cells((from, to): (usize, usize), sender: u16, sent: &Sent, receiver: &Notes) -> [Cell; 3] {
    let datagrams = |class: Class, sent: u64| {
        let received = receiver.flows.get(&class.flow(sender)).map_or(0, |flow| flow.received);
        let lost = sent.saturating_sub(received);
        Cell { from, to, class, sent, lost, trials: sent, failed: lost }
    };
    let came = |serial: u16| receiver.bursts.get(&sender)?.get(usize::from(serial)).copied();
    let missing = || {
        sent.doubtful.iter().map(|&(serial, left)| left.saturating_sub(came(serial).unwrap_or(0)))
    };
    let bursts = Cell {
        from,
        to,
        class: Class::Burst,
        sent: sent.segments,
        lost: missing().map(u64::from).sum::<u64>().min(sent.segments),
        trials: sent.bursts,
        failed: (missing().filter(|&segments| segments > 0).count() as u64).min(sent.bursts),
    };
    [datagrams(Class::Small, sent.small), datagrams(Class::Full, sent.full), bursts]
}
