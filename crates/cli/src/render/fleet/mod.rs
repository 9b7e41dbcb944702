//! The ranked view of many hosts.

mod heat_map;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use dropsleuth_agent::fleet::{Fleet, Host, Source, Status};
use dropsleuth_agent::time;
use dropsleuth_core::report::{Finding, Place, Report};
use dropsleuth_core::text::{count, list, number};
use serde_json::{Value, json};

use super::document::Align::{Left, Right};
use super::document::Tone::{Bold, Risk};
use super::document::{Document, Section, Table};

const ROWS_SHOWN: usize = 20;
/// A cause with more findings than this is shown as one.
const FINDINGS_OF_A_CAUSE: usize = 2;
const SPARK_WIDTH: usize = 20;
const SPARKS: [char; 7] = ['▂', '▃', '▄', '▅', '▆', '▇', '█'];
const NO_PATTERN: &str =
    "The hosts that lose packets share nothing known that luck would not explain.";

pub struct Overview<'a> {
    pub fleet: &'a Fleet,
    pub all: bool,
}

impl Overview<'_> {
    /// The report for people, in which a widespread cause has one finding.
    pub fn shortened(&self, report: &Report) -> Report {
        let mut groups: BTreeMap<_, Vec<&Finding>> = BTreeMap::new();
        report
            .findings
            .iter()
            .for_each(|it| groups.entry((it.cause, it.severity)).or_default().push(it));
        let mut short = Report { findings: Vec::new(), ..report.clone() };
        for group in groups.values() {
            match self.all || group.len() <= FINDINGS_OF_A_CAUSE {
                true => short.findings.extend(group.iter().copied().cloned()),
                false => short.findings.push(sum(group)),
            }
        }
        short.rank();
        short
    }

    /// Nothing is known of any host.
    pub fn is_blind(&self) -> bool {
        self.fleet.hosts.iter().all(|host| host.reason.is_some() && host.causes.is_empty())
    }

    fn census(&self) -> String {
        let Fleet { hosts, window, .. } = self.fleet;
        let [losing, missing, healthy] = [Status::Loss, Status::Missing, Status::Healthy]
            .map(|status| number(self.fleet.with_status(status).count() as u64));
        format!(
            "{}: {losing} losing packets, {missing} missing, {healthy} healthy, in the {} to {} UTC",
            count(hosts.len() as u64, "host"),
            time::span(window.until - window.since),
            time::readable(window.until),
        )
    }

    fn losing(&self) -> Vec<&Host> {
        self.fleet.hosts.iter().filter(|host| !host.causes.is_empty()).collect()
    }

    fn patterns(&self) -> Vec<&str> {
        let found: Vec<_> = self.fleet.patterns.iter().map(|it| it.summary.as_str()).collect();
        if found.is_empty() && self.losing().len() > 2 { vec![NO_PATTERN] } else { found }
    }
}

/// The total of ranked findings, with the evidence and advice of the first.
fn sum(group: &[&Finding]) -> Finding {
    let worst = group[0];
    let hosts: BTreeSet<_> = group.iter().map(|it| &it.place.host).collect();
    let mut sum = Finding {
        out_of: None,
        place: Place::default(),
        path: Vec::new(),
        summary: format!(
            "At {} on {} (--all shows each). The worst is on {}: {}",
            count(group.len() as u64, "place"),
            count(hosts.len() as u64, "host"),
            worst.place.host.as_deref().unwrap_or_default(),
            worst.summary,
        ),
        ..worst.clone()
    };
    group[1..].iter().for_each(|other| sum.add_count(other));
    sum
}

fn causes(host: &Host) -> String {
    let mut causes: Vec<_> = host.causes.iter().collect();
    causes.sort_by_key(|(cause, packets)| (cause.may_be_intended(), Reverse(**packets)));
    list(causes.into_iter().map(|(cause, _)| cause), 1)
}

fn lost(host: &Host) -> String {
    host.packets.map_or("?".into(), number)
}

fn remarks(host: &Host) -> String {
    let remarks = [
        (host.outlier, "outlier"),
        (host.source == Source::NodeExporter, "no agent"),
        (host.source == Source::SnmpExporter, "switch"),
        (host.reason.is_some(), "missing"),
    ];
    remarks.iter().filter(|(holds, _)| *holds).map(|(_, it)| *it).collect::<Vec<_>>().join(", ")
}

/// The host's loss over time, against its own peak. A blank is not on record.
fn spark(host: &Host) -> String {
    let cells = host.timeline.as_deref().unwrap_or_default();
    let chunks = cells.chunks(cells.len().div_ceil(SPARK_WIDTH).max(1));
    let sums: Vec<_> =
        chunks.map(|chunk| chunk.iter().flatten().copied().reduce(u64::saturating_add)).collect();
    let peak = sums.iter().flatten().copied().max().unwrap_or(0) as f64;
    let mark = |sum: &Option<u64>| match *sum {
        None => ' ',
        Some(0) => '·',
        Some(sum) => SPARKS[(sum as f64 / peak * (SPARKS.len() - 1) as f64) as usize],
    };
    sums.iter().map(mark).collect()
}

impl Section for Overview<'_> {
    fn json(&self) -> Vec<(&'static str, Value)> {
        let Fleet { hosts, window, patterns, .. } = self.fleet;
        let missing = self.fleet.with_status(Status::Missing);
        let missing =
            missing.map(|it| json!({"host": it.host, "address": it.address, "reason": it.reason}));
        let window = json!({
            "since_unix_s": time::seconds(window.since),
            "until_unix_s": time::seconds(window.until),
            "first_step_unix_s": time::seconds(window.first_step()),
            "step_s": time::seconds(window.step()),
            "steps": window.steps(),
        });
        vec![
            ("window", window),
            ("patterns", json!(patterns)),
            ("missing", missing.collect()),
            ("hosts", json!(hosts)),
        ]
    }

    fn show(&self, doc: &mut Document) {
        doc.heading(&self.census());
        doc.gap();
        let room = doc.room(ROWS_SHOWN, self.all);
        let hosts = if self.all { self.fleet.hosts.iter().collect() } else { self.losing() };
        if !hosts.is_empty() && !doc.is_page() {
            let row =
                |it: &&Host| vec![it.host.clone(), lost(it), spark(it), causes(it), remarks(it)];
            let columns =
                [("Host", Left), ("Lost", Right), ("When", Left), ("Cause", Left), ("", Left)];
            doc.table(Table::new(&columns, hosts.iter().take(room).map(row)));
            doc.rest(hosts.len(), room, "--all");
            doc.gap();
        }
        self.patterns().iter().for_each(|it| doc.fact((Bold, "Shared   "), it));
        doc.figure(|| heat_map::draw(self.fleet));
        doc.gap();
        for host in self.fleet.with_status(Status::Missing).take(room) {
            let text = format!("{}: {}", host.host, host.reason.as_deref().unwrap_or_default());
            doc.fact((Risk, "Missing  "), &text);
        }
        doc.rest(self.fleet.with_status(Status::Missing).count(), room, "--all");
    }
}
