//! `dropsleuth diagnose`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use dropsleuth_core::report::Cause;
use dropsleuth_linux::watch::{Watch, WatchOptions};

use crate::files::{self, Kind};
use crate::interrupt;
use crate::output::{self, OutputArgs, Status};
use crate::render::timeline::OverTime;
use crate::window::{Window, WindowArgs};

const DEFAULT_DURATION: Duration = Duration::from_secs(10);

/// Watch this host, and tell where, why and how many packets it loses
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    sudo dropsleuth diagnose                      watch every namespace for 10 s\n  \
    sudo dropsleuth diagnose --netns web -- ./load-test.sh")]
pub struct Args {
    #[command(flatten)]
    window: WindowArgs,

    #[command(flatten)]
    scope: ScopeArgs,

    /// Save what was seen, for `dropsleuth analyze`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,

    /// For `git bisect run`: exit with 1 only if this cause lost packets, 0 if it lost none, and
    /// 125 if that cannot be told (repeatable)
    #[arg(long, value_name = "CAUSE", value_delimiter = ',')]
    fail_on: Vec<Cause>,

    #[command(flatten)]
    output: OutputArgs,
}

/// What to watch, and how.
#[derive(clap::Args)]
pub struct ScopeArgs {
    /// Watch only this namespace: a name from `ip netns`, a path or a pid (repeatable)
    #[arg(long, value_name = "NAME")]
    pub netns: Vec<String>,

    /// Use counters only, and load no BPF program
    #[arg(long)]
    pub no_trace: bool,
}

impl ScopeArgs {
    pub fn options(&self) -> WatchOptions {
        WatchOptions { netns: self.netns.clone(), trace: !self.no_trace }
    }
}

pub fn run(args: Args) -> Result<Status> {
    match diagnose(&args) {
        // To `git bisect run`, status 2 would mean that the revision is bad.
        Err(error) if !args.fail_on.is_empty() => {
            output::complain(&error);
            Ok(Status::Untested)
        }
        other => other,
    }
}

fn diagnose(args: &Args) -> Result<Status> {
    args.output.check()?;
    files::check(args.save.as_deref(), Kind::Recording)?;
    interrupt::catch();
    let mut watch = Watch::start(&args.scope.options())?;
    let window =
        Window { label: Some("Watching"), default: Some(DEFAULT_DURATION), json: args.output.json };
    let succeeded = args.window.run_checked(window, |timeout| {
        watch.poll(timeout);
        Ok(true)
    })?;
    let recording = watch.finish();
    args.output.learn_names(std::slice::from_ref(&recording));
    // A full disk must not cost the user the report as well.
    let saved = args.save.as_ref().map(|path| files::save_recording(path, &recording)).transpose();
    let mut report = dropsleuth_core::diagnose(&recording);
    if recording.snapshots.iter().all(|snapshot| snapshot.namespaces.is_empty()) {
        report.checked_nothing("no namespace could be read; run it with sudo");
    }
    let fails = report.losses().any(|finding| args.fail_on.contains(&finding.cause));
    let status = args.output.emit(report, &[&OverTime(std::slice::from_ref(&recording))])?;
    saved?;
    if args.fail_on.is_empty() || fails {
        return Ok(if fails { Status::LossFound } else { status });
    }
    ensure!(status != Status::Inconclusive, "too little was checked, so the test shows nothing");
    ensure!(succeeded && !interrupt::requested(), "the test did not finish, so it shows nothing");
    let is_blind = |&&cause: &&Cause| recording.tracing.is_none() && cause.needs_tracing();
    match args.fail_on.iter().find(is_blind) {
        Some(cause) => bail!("{cause} cannot be seen without tracing"),
        None => Ok(Status::Done),
    }
}
