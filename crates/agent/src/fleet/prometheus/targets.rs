//! Which targets there are, what they are, and whether they answer.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use dropsleuth_core::report::Unchecked;

use super::api::{LOOKBACK_S, Series, Server, TargetKey};
use super::bonds::Bonds;
use super::counters::Rises;
use super::{node, switch};
use crate::fleet::{Host, Source};
use crate::time;

#[derive(Default)]
pub struct Target {
    pub host: Host,
    pub rises: Rises,
    /// Peaks and other figures that are no counters, by the name of their part.
    pub levels: BTreeMap<String, u64>,
    pub bonds: Bonds,
    /// Its last `up` in the window.
    up: Option<bool>,
    is_current: bool,
    was_there_before: bool,
    started_inside: bool,
}

pub type Targets = BTreeMap<TargetKey, Target>;

impl Target {
    /// Whether all that a new series of it has counted happened in the window.
    pub fn starts_at_zero(&self) -> bool {
        self.host.source == Source::Agent && (self.was_there_before || self.started_inside)
    }

    fn is(&mut self, source: Source) {
        self.host.source = self.host.source.min(source);
    }

    fn read(&mut self, series: &Series) {
        let host = &mut self.host;
        match series.part() {
            "up" => {
                self.up = self.up.max(Some(series.value() > 0));
                series.own_labels().for_each(|(name, value)| host.learn(name, value));
            }
            "current" => self.is_current = true,
            "before" => self.was_there_before = true,
            "started" => self.started_inside = true,
            "untraced" => host.unchecked.push(Unchecked::new(
                "drops that no counter records",
                "tracing; the agent's log says why it is off",
            )),
            "agent" => {
                host.learn_agent(|name| series.label(name));
                self.is(Source::Agent);
            }
            "uname" => {
                let name = Some(series.label("nodename")).filter(|name| !name.is_empty());
                host.hostname = host.hostname.take().or(name.map(str::to_owned));
                host.learn("kernel", series.label("release"));
                self.is(Source::NodeExporter);
            }
            "os" => host.learn("os", series.label("pretty_name")),
            "model" => host.learn("model", series.label("product_name")),
            "nic" => {
                host.learn("driver", series.label("driver"));
                host.learn("firmware", series.label("firmware_version"));
            }
            "node" => self.is(Source::NodeExporter),
            "switch" => self.is(Source::SnmpExporter),
            _ => {}
        }
    }
}

pub fn read(server: &Server) -> Result<Targets> {
    let last = |name| server.over("last_over_time", name);
    let by = |labels: &str, query: String| format!("count by(job,instance{labels})({query})");
    let any = |query: &dyn Fn(&'static str) -> String, names: &[&'static str]| {
        by("", names.iter().map(|name| query(name)).collect::<Vec<_>>().join(" or "))
    };
    let lately = |name| format!("last_over_time({}[{LOOKBACK_S}s])", server.select(name, &[]));
    // Series that were pushed or imported come without `up`.
    let signs = [&["dropsleuth_info"], node::SIGNS, switch::SIGNS].concat();
    let start = server.over("min_over_time", "dropsleuth_start_time_seconds");
    let parts = [
        ("up", last("up")),
        ("current", any(&lately, &signs)),
        ("before", any(&|name| server.before(name), &signs)),
        ("started", by("", format!("{start}>={}", time::seconds(server.window.since)))),
        ("untraced", by("", format!("{}==0", last("dropsleuth_tracing")))),
        ("agent", by(",host,kernel,os,drivers,version", last("dropsleuth_info"))),
        ("uname", by(",nodename,release", last("node_uname_info"))),
        ("os", by(",pretty_name", last("node_os_info"))),
        ("model", by(",product_name", last("node_dmi_info"))),
        ("nic", by(",driver,firmware_version", last("node_ethtool_info"))),
        ("node", any(&last, node::SIGNS)),
        ("switch", any(&last, switch::SIGNS)),
    ];
    let mut targets = Targets::new();
    for series in server.parts(parts)? {
        targets.entry(series.target()).or_default().read(&series);
    }
    keep_ours(&mut targets);
    for ((_, instance), target) in &mut targets {
        target.host.address.clone_from(instance);
        target.host.reason = match (target.up, target.host.source, target.is_current) {
            (Some(false), ..) => Some("its last scrape failed (up is 0)"),
            (_, Source::Unknown, _) => {
                Some("it answers, but with none of the series that are read")
            }
            (_, _, false) => Some("it has no sample in the last 5 minutes of the window"),
            _ => None,
        }
        .map(str::to_owned);
        target.host.is_late = !target.was_there_before && target.host.reason.is_none();
    }
    Ok(targets)
}

/// A target that has shown nothing is ours unless the rest of its job shows it to be something else.
fn keep_ours(targets: &mut Targets) {
    let jobs = |wanted: &dyn Fn(&Target) -> bool| -> HashSet<String> {
        targets.iter().filter(|(_, it)| wanted(it)).map(|((job, _), _)| job.clone()).collect()
    };
    let ours = jobs(&|target| target.host.source != Source::Unknown);
    let foreign = jobs(&|target| target.host.source == Source::Unknown && target.up == Some(true));
    targets.retain(|(job, _), target| match (target.host.source, target.up) {
        (Source::Unknown, Some(false)) => ours.contains(job) || !foreign.contains(job),
        (Source::Unknown, Some(true)) => job.contains("dropsleuth"),
        (source, _) => source != Source::Unknown,
    });
}
