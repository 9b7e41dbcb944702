//! `halo`: what loss costs a job whose ranks wait for their neighbours.

mod grid;

use std::time::Duration;

use anyhow::{Result, bail};
use dropsleuth_core::report::{Cause, Confidence, Finding, Place};
use dropsleuth_core::setting::command;
use dropsleuth_core::text::{count, list};
use serde::Serialize;

use self::grid::{Costs, Grid};
use crate::client::{out_of_turn, rate_ruled_out};
use crate::latency::{Bucket, Latencies, Percentiles};
use crate::net::{self, GiveUp};
use crate::peers::{Party, Unreachable};
use crate::wire::{HaloOrder, RankLog, Reply, Request};

const LARGER_GRIDS: [usize; 5] = [16, 32, 64, 256, 1024];

#[derive(Debug, Clone, Serialize)]
pub struct Halo {
    pub rows: usize,
    pub columns: usize,
    pub steps: u64,
    pub seconds: f64,
    pub messages: u64,
    /// Packets that were lost, each of which made a message wait for a retransmission timer.
    pub stalls: u64,
    /// Steps that waited as long as for a timer, whatever the reason.
    pub slow_steps: u64,
    /// Computing time over total time.
    pub efficiency: f64,
    /// Of the longest wait of any rank in each step.
    pub worst_wait_us: Percentiles,
    pub histogram: Vec<Bucket>,
    pub ranks: Vec<Rank>,
    pub projection: Vec<Projection>,
    pub loss_rate_ruled_out: Option<f64>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Rank {
    pub name: String,
    pub efficiency: f64,
    /// Of what this rank sent.
    pub retransmissions: u32,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Projection {
    pub ranks: usize,
    pub efficiency: f64,
}

pub fn run(party: Party, compute: Duration, stop: GiveUp) -> Result<(Halo, Vec<Unreachable>)> {
    let grid = Grid::new(party.members.len());
    let answers = net::in_parallel(party.members.iter().enumerate(), |(rank, member)| {
        let order = HaloOrder {
            own: rank as u16,
            neighbours: grid.neighbours(rank).map(|other| party.target(other)).collect(),
            compute_us: compute.as_micros() as u32,
            warm_up: (grid.rows() + grid.columns) as u16,
        };
        match member.session.order(&Request::Halo(order), stop)? {
            Reply::Ranked(log) => Ok(log),
            _ => Err(out_of_turn()),
        }
    })?;
    let (mut logs, mut failed) = (Vec::new(), Vec::new());
    for (member, answer) in party.members.iter().zip(answers) {
        match answer {
            Ok(log) => logs.push((member.peer.name.clone(), log)),
            Err(error) => failed.push(Unreachable::new(&member.peer, &error)),
        }
    }
    if logs.iter().all(|(_, log)| log.waits_us.is_empty()) {
        let reasons = failed.iter().map(|rank| format!("; {}: {}", rank.name, rank.why));
        bail!("the ranks completed no step{}", reasons.take(4).collect::<String>());
    }
    // What was sent to a rank that died was sent again too, and is no loss of the network.
    let beside_the_dead: Vec<_> = (party.members.iter().enumerate())
        .filter(|(_, member)| failed.iter().any(|dead| dead.name == member.peer.name))
        .flat_map(|(rank, _)| grid.neighbours(rank).map(|other| &party.members[other].peer.name))
        .collect();
    logs.iter_mut()
        .filter(|(name, _)| beside_the_dead.contains(&name))
        .for_each(|(_, log)| log.lost = 0);
    let mut halo = summarise(grid, &logs);
    halo.loss_rate_ruled_out = halo.loss_rate_ruled_out.filter(|_| failed.is_empty());
    Ok((halo, [party.unreachable, failed].concat()))
}

fn summarise(grid: Grid, logs: &[(String, RankLog)]) -> Halo {
    let all = || logs.iter().map(|(_, log)| log);
    let waited = |log: &RankLog| log.waits_us.iter().map(|&wait| f64::from(wait)).sum::<f64>();
    let steps = all().map(|log| log.waits_us.len()).max().unwrap_or(0);
    let worst_in =
        |step| all().filter_map(|log| log.waits_us.get(step)).copied().max().unwrap_or(0);
    let mut worst = Latencies::default();
    (0..steps).for_each(|step| worst.record(Duration::from_micros(worst_in(step).into())));

    let computing: f64 = all().map(|log| log.computing_us as f64).sum();
    let total = computing + all().map(waited).sum::<f64>();
    let rank_steps = all().map(|log| log.waits_us.len()).sum::<usize>() as f64;
    let stalls: u64 = all().map(|log| u64::from(log.lost)).sum();
    let messages = (steps * grid.edges().len()) as u64;
    let timer = all().map(|log| log.timer_us).min().unwrap_or(0);
    // With loss, the model supplies the long waits; without, they belong to the usual cost.
    let usual =
        || all().flat_map(|log| &log.waits_us).filter(|&&wait| stalls == 0 || wait < timer / 2);
    let costs = Costs {
        compute: computing / rank_steps,
        exchange: usual().map(|&wait| f64::from(wait)).sum::<f64>() / usual().count().max(1) as f64,
        stall: timer.into(),
        stalls_per_message: stalls as f64 / messages as f64,
    };
    let rank = |(name, log): &(String, RankLog)| Rank {
        name: name.clone(),
        efficiency: log.computing_us as f64 / (log.computing_us as f64 + waited(log)).max(1.0),
        retransmissions: log.lost,
    };
    let project = |ranks| Projection { ranks, efficiency: Grid::new(ranks).efficiency(costs) };
    Halo {
        rows: grid.rows(),
        columns: grid.columns,
        steps: steps as u64,
        seconds: total / logs.len() as f64 / 1e6,
        messages,
        stalls,
        slow_steps: (0..steps).filter(|&step| worst_in(step) >= timer / 2).count() as u64,
        efficiency: computing / total,
        worst_wait_us: worst.percentiles(),
        histogram: worst.buckets(&[]),
        ranks: logs.iter().map(rank).collect(),
        projection: LARGER_GRIDS
            .into_iter()
            .filter(|&ranks| ranks > grid.ranks)
            .map(project)
            .collect(),
        loss_rate_ruled_out: rate_ruled_out(2 * messages).filter(|_| stalls == 0),
    }
}

impl Halo {
    pub fn finding(&self) -> Option<Finding> {
        let mut finding =
            Finding::new(Cause::PATH_LOSS, Confidence::Likely, Some(self.stalls), Place::default());
        finding.out_of = Some(2 * self.messages);
        finding.summary = format!(
            "{} went missing between ranks that had to wait for a timer; the job computed {:.1}% of the time.",
            count(self.stalls, "packet"),
            self.efficiency * 100.0
        );
        let senders = self.ranks.iter().filter(|rank| rank.retransmissions > 0);
        let senders = senders.map(|rank| format!("{} by {}", rank.retransmissions, rank.name));
        finding.cite(format!("sent again: {}", list(senders, 6)), "probe: TCP_INFO of every rank");
        finding.next_step(
            "Find the node or link that loses them.",
            command!("dropsleuth probe mesh --peers FILE"),
        );
        (self.stalls > 0).then_some(finding)
    }
}
