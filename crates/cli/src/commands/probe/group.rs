//! The probes among many peers: `mesh` and `halo`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dropsleuth_core::report::{Report, Unchecked};
use dropsleuth_probe::limits::{MOST_STEPS, SHORTEST_STEP};
use dropsleuth_probe::peers::{self, Party, Unreachable};
use dropsleuth_probe::{halo, mesh};

use super::matrix::Matrix;
use super::ranks::Ranks;
use super::run::{RunArgs, resolve};
use crate::output::{Status, warn};
use crate::redaction;
use crate::window::parse_duration;

#[derive(clap::Args)]
struct GroupArgs {
    /// One "NAME ADDR:PORT [SITE]" on each line; all run `probe serve` with the same token
    #[arg(long, value_name = "FILE")]
    peers: PathBuf,

    #[command(flatten)]
    run: RunArgs,
}

/// Measure between all pairs of peers, and name the sites, nodes or links that lose packets
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  dropsleuth probe mesh --peers sites.txt --save before.json")]
pub struct MeshArgs {
    /// Small and full-size packets a second for each pair, with a tenth as many TCP bursts
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..=5000))]
    rate: u32,

    #[command(flatten)]
    group: GroupArgs,
}

/// Act like a parallel job on a 2D grid, and tell what loss costs it now and on more ranks
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  dropsleuth probe halo --peers nodes.txt --compute 20ms --duration 1m"
)]
pub struct HaloArgs {
    /// How long each rank computes between two exchanges
    #[arg(long, value_name = "TIME", default_value = "5ms", value_parser = parse_duration)]
    compute: Duration,

    #[command(flatten)]
    group: GroupArgs,
}

pub fn mesh(MeshArgs { rate, group }: MeshArgs) -> Result<Status> {
    let party = group.gather()?;
    let mesh = group.run.with_progress(|stop| mesh::run(party, rate, stop))?;
    let report = with_absentees(mesh.report(), &mesh.unreachable);
    let status = group.run.report.emit(report, &[&Matrix::new(&mesh)])?;
    ensure!(
        status == Status::LossFound || !mesh.cells.is_empty(),
        "no pair of peers could be measured"
    );
    Ok(status)
}

pub fn halo(HaloArgs { compute, group }: HaloArgs) -> Result<Status> {
    let time = group.run.duration;
    ensure!(
        (SHORTEST_STEP..=time).contains(&compute),
        "--compute must lie between 100us and --duration"
    );
    ensure!(
        time.div_duration_f64(compute) <= MOST_STEPS as f64,
        "that is over {MOST_STEPS} steps; raise --compute"
    );
    let party = group.gather()?;
    let (halo, unreachable) = group.run.with_progress(|stop| halo::run(party, compute, stop))?;
    let report = with_absentees(Report::new(halo.finding().into_iter().collect()), &unreachable);
    group.run.report.emit(report, &[&Ranks { halo, unreachable }])
}

impl GroupArgs {
    fn gather(&self) -> Result<Party> {
        let key = self.run.prepare()?;
        let peers = dropsleuth_input::read_text(&self.peers, 1)
            .inspect(|text| redaction::learn_list(text))
            .and_then(|text| peers::parse(&text, resolve))
            .with_context(|| format!("cannot use {}", self.peers.display()))?;
        let key = key.context(
            "peers send to each other only for a caller with their token: set DROPSLEUTH_TOKEN or --token-file",
        )?;
        Party::gather(&peers, &key, self.run.duration)
    }
}

fn with_absentees(mut report: Report, unreachable: &[Unreachable]) -> Report {
    for Unreachable { name, why } in unreachable {
        warn(&format!("{name} is unreachable: {why}"));
        let needs = format!("`probe serve` there, with the same token ({why})");
        report.unchecked.push(Unchecked::new(format!("{name}, which is unreachable"), needs));
    }
    report
}
