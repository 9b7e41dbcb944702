//! `dropsleuth bisect queues`.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dropsleuth_core::bisect::queues::{Cell, pattern};
use dropsleuth_core::model::CpuSet;
use dropsleuth_core::plan::{self, Channel, DeviceKnob, Entry, Setting};
use dropsleuth_core::report::Cause;
use dropsleuth_core::text::{count, number};
use dropsleuth_linux::apply::{self, Device};
use serde_json::{Value, json};

use crate::changing::CommonArgs;
use crate::commands::diagnose::ScopeArgs;
use crate::device_arg::DeviceArg;
use crate::output::{Status, note};
use crate::render::document::Tone::Plain;
use crate::render::document::{Document, Section, Table};
use crate::trial::{self, Ending};
use crate::window::parse_duration;

const USUAL_COUNTS: [u32; 6] = [1, 2, 3, 4, 6, 8];
const MOST_CELLS: usize = 1024;

/// Sweep NIC and tap queue counts, and show where packets are lost
///
/// For each pair of counts it sets the NIC's channels, runs COMMAND and counts the loss. Only a
/// tap's reader can open or close its queues, so COMMAND does that: it finds the counts in
/// DROPSLEUTH_TAP_QUEUES and DROPSLEUTH_NIC_QUEUES. The NIC is always put back.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    sudo dropsleuth bisect queues --nic eth0 --nic-queues 1-4 --tap-queues 1-4,8 -- sh -c \\\n    \
    'ssh guest ethtool -L eth0 combined $DROPSLEUTH_TAP_QUEUES; ./load-test.sh'")]
pub struct Args {
    /// The NIC whose channels are changed
    #[arg(long, value_name = "[NETNS:]DEVICE")]
    nic: DeviceArg,

    /// The NIC's counts to try, such as 1-4,8 [default: those of 1-4,6,8 that it can have]
    #[arg(long, value_name = "LIST", value_parser = parse_counts)]
    nic_queues: Option<BTreeSet<u32>>,

    /// The tap's counts to try; without them, only the NIC is swept
    #[arg(long, value_name = "LIST", value_parser = parse_counts)]
    tap_queues: Option<BTreeSet<u32>>,

    /// Count only this cause's loss (repeatable) [default: all that cannot be intended]
    #[arg(long, value_name = "CAUSE", value_delimiter = ',')]
    cause: Vec<Cause>,

    /// COMMAND must end within this time, or it proves nothing
    #[arg(short, long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    duration: Duration,

    #[command(flatten)]
    scope: ScopeArgs,

    /// The load. A status other than 0 marks the counts as bad too, if it passes at others
    #[arg(last = true, value_name = "COMMAND", required = true)]
    command: Vec<OsString>,
}

fn parse_counts(text: &str) -> Result<BTreeSet<u32>, &'static str> {
    let counts = CpuSet::from_list(&text.replace(' ', "")).map(|counts| counts.0);
    counts.filter(|it| it.first() > Some(&0)).ok_or("write counts from 1 up, such as 1-4,8")
}

pub fn run(args: Args, common: &CommonArgs) -> Result<Status> {
    let DeviceArg { netns, device: name } = &args.nic;
    let cannot = || format!("cannot sweep the queues of {}", args.nic);
    let mut device = Device::open(netns.as_deref(), name).with_context(cannot)?;
    let (knobs, most) = channels(&mut device).with_context(cannot)?;
    let usual = || USUAL_COUNTS.into_iter().filter(|&count| count <= most).collect();
    let nics = args.nic_queues.clone().unwrap_or_else(usual);
    ensure!(nics.last() <= Some(&most), "{} can have at most {most} queues", args.nic);
    let taps: Vec<Option<u32>> = match &args.tap_queues {
        Some(counts) => counts.iter().copied().map(Some).collect(),
        None => vec![None],
    };
    let runs = nics.len() * taps.len();
    ensure!(runs <= MOST_CELLS, "that makes {runs} runs, and the most is {MOST_CELLS}");
    common.ask("Go on?", |doc| {
        let (runs, nic) = (count(runs as u64, "time"), &args.nic);
        let text = format!("This runs the command {runs}, and changes the queues of {nic}.");
        doc.paragraph(Plain, &format!("{text} Most drivers reset the link each time."));
    })?;

    let store = super::open_store(common)?;
    let settings =
        knobs.iter().map(|knob| Setting::on_device(netns.as_deref(), name, knob.clone()));
    let own: Vec<Entry> = settings.map(|setting| apply::keep(&setting)).collect::<Result<_>>()?;
    let entries = [apply::bystanders(&own[0].setting, &own[0].new)?, own].concat();
    let cells = super::restoring(&store, entries, || {
        let mut cells = Vec::new();
        for &nic in &nics {
            for knob in &knobs {
                let set = device.write(knob, &plan::Value::Number(nic.into()));
                set.with_context(|| format!("cannot give {} {nic} queues", args.nic))?;
            }
            for &tap in &taps {
                cells.push(args.measure(nic, tap)?);
            }
        }
        Ok(cells)
    })?;
    let is_inconclusive = cells.iter().any(|cell| cell.proves_nothing(&cells));
    let status = common.emit("Loss by queue count", &Grid { cells, columns: taps.len() })?;
    Ok(if is_inconclusive { Status::Inconclusive } else { status })
}

/// The channels that make up the device's queue count, and the largest count.
fn channels(device: &mut Device) -> Result<(Vec<DeviceKnob>, u32)> {
    let [combined, rx, tx] =
        [Channel::Combined, Channel::Rx, Channel::Tx].map(DeviceKnob::Channels);
    match device.size(&combined) {
        Ok((1.., most)) => Ok((vec![combined], most)),
        _ => {
            let most = device.size(&rx)?.1.min(device.size(&tx)?.1);
            Ok((vec![rx, tx], most))
        }
    }
}

impl Args {
    fn measure(&self, nic_queues: u32, tap_queues: Option<u32>) -> Result<Cell> {
        let mut command = trial::command(&self.command)?;
        command.env("DROPSLEUTH_NIC_QUEUES", nic_queues.to_string());
        command.envs(tap_queues.map(|count| ("DROPSLEUTH_TAP_QUEUES", count.to_string())));
        let mut scope = self.scope.options();
        if scope.netns.is_empty() {
            scope.netns.extend(self.nic.netns.clone());
        }
        let (ending, report) = trial::watch(&mut command, self.duration, &scope)?;
        let counts = |cause: Cause| match self.cause.is_empty() {
            true => !cause.may_be_intended(),
            false => self.cause.contains(&cause),
        };
        let lost = report.losses().filter(|it| counts(it.cause)).filter_map(|it| it.packets).sum();
        let (command_failed, command_hung) = (ending == Ending::Failed, ending == Ending::TimedOut);
        let cell = Cell { nic_queues, tap_queues, lost, command_failed, command_hung };
        let tap = tap_queues.map(|count| format!(", tap {count}")).unwrap_or_default();
        note(&format!("NIC {nic_queues}{tap}: lost {}", shown(&cell)));
        Ok(cell)
    }
}

fn shown(cell: &Cell) -> String {
    match cell {
        Cell { command_hung: true, lost, .. } => format!("{} (hung)", number(*lost)),
        Cell { command_failed: true, lost, .. } => format!("{} (failed)", number(*lost)),
        Cell { lost, .. } => number(*lost),
    }
}

struct Grid {
    cells: Vec<Cell>,
    columns: usize,
}

impl Section for Grid {
    fn json(&self) -> Vec<(&'static str, Value)> {
        vec![("cells", json!(self.cells)), ("pattern", json!(pattern(&self.cells)))]
    }

    fn show(&self, doc: &mut Document) {
        let title = |cell: &Cell| cell.tap_queues.map(|count| format!("tap {count}"));
        let taps = Vec::from_iter(self.cells[..self.columns].iter().map(title));
        let taps = taps.iter().map(|title| title.as_deref().unwrap_or_default());
        let cell = |cell: &Cell| {
            if cell.is_bad() || cell.command_hung { shown(cell) } else { ".".to_owned() }
        };
        let rows = self.cells.chunks(self.columns).map(|row| {
            [format!("NIC {}", row[0].nic_queues)].into_iter().chain(row.iter().map(cell)).collect()
        });
        let titles = Vec::from_iter(["Packets lost"].into_iter().chain(taps));
        let mut table = Table::of_numbers(&titles, 1, rows);
        let worst = self.cells.iter().map(|cell| cell.lost).fold(1, u64::max);
        for (index, cell) in self.cells.iter().enumerate() {
            if cell.is_bad() && !cell.proves_nothing(&self.cells) {
                let at = (index / self.columns, 1 + index % self.columns);
                table.tints.insert(at, 20.0 + 40.0 * cell.lost as f64 / worst as f64);
            }
        }
        doc.table(table);
        doc.gap();
        doc.heading(&pattern(&self.cells));
    }
}
