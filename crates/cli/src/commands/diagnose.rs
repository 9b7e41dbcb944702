//! `dropsleuth diagnose`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use dropsleuth_linux::watch::{Watch, WatchOptions};

use crate::output::{OutputArgs, Status};
use crate::render::timeline::OverTime;
use crate::window::{Window, WindowArgs};
use crate::{files, interrupt};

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
    args.output.check()?;
    args.save.as_deref().map(files::check_writable).transpose()?;
    interrupt::catch();
    let mut watch = Watch::start(&args.scope.options())?;
    let window =
        Window { label: Some("Watching"), default: Some(DEFAULT_DURATION), json: args.output.json };
    args.window.run(window, |timeout| {
        watch.poll(timeout);
        Ok(true)
    })?;
    let recording = watch.finish();
    // A full disk must not cost the user the report as well.
    let saved = args.save.as_ref().map(|path| args.output.save(path, &recording)).transpose();
    let status = args.output.emit(
        dropsleuth_core::diagnose(&recording),
        &[&OverTime(std::slice::from_ref(&recording))],
    )?;
    let saw_nothing = recording.snapshots.iter().all(|snapshot| snapshot.namespaces.is_empty());
    ensure!(!saw_nothing, "no namespace could be read, so nothing was checked; run it with sudo");
    saved.map(|_| status)
}
