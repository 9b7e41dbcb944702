//! One module for each command.

mod agent;
mod analyze;
mod bisect;
mod capture;
mod conntrack;
mod diagnose;
mod diff;
mod explain;
mod fleet;
mod history;
mod lab;
mod manual;
mod pcap;
mod probe;
mod top;
mod trace;
mod tune;

use anyhow::Result;

use crate::output::Status;

#[derive(clap::Subcommand)]
pub enum Command {
    Diagnose(diagnose::Args),
    Analyze(analyze::Args),
    Trace(trace::Args),
    Pcap(pcap::Args),
    Capture(capture::Args),
    Probe(probe::Args),
    Diff(diff::Args),
    Conntrack(conntrack::Args),
    Tune(tune::Args),
    Bisect(bisect::Args),
    Explain(explain::Args),
    Lab(lab::Args),
    Agent(agent::Args),
    History(history::Args),
    Top(top::Args),
    Fleet(fleet::Args),
    Completions(manual::CompletionArgs),
    Manual(manual::Args),
}

impl Command {
    pub fn run(self) -> Result<Status> {
        match self {
            Command::Diagnose(args) => diagnose::run(args),
            Command::Analyze(args) => analyze::run(args),
            Command::Trace(args) => trace::run(args),
            Command::Pcap(args) => pcap::run(args),
            Command::Capture(args) => capture::run(args),
            Command::Probe(args) => probe::run(args),
            Command::Diff(args) => diff::run(args),
            Command::Conntrack(args) => conntrack::run(args),
            Command::Tune(args) => tune::run(args),
            Command::Bisect(args) => bisect::run(args),
            Command::Explain(args) => explain::run(args),
            Command::Lab(args) => lab::run(args),
            Command::Agent(args) => agent::run(args),
            Command::History(args) => history::run(args),
            Command::Top(args) => top::run(args),
            Command::Fleet(args) => fleet::run(args),
            Command::Completions(args) => manual::complete(args),
            Command::Manual(args) => manual::run(args),
        }
    }
}
