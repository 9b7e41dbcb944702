//! One run of the user's command as a test, for `tune apply --verify` and `bisect`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dropsleuth_core::report::Report;
use dropsleuth_linux::watch::{Watch, WatchOptions};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::interrupt;

const STEP: Duration = Duration::from_millis(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Passed,
    Failed,
    TimedOut,
}

/// Its output goes to standard error, which leaves standard output to the result.
pub fn command(words: &[OsString]) -> Result<Command> {
    let (program, arguments) = words.split_first().context("give the test as -- COMMAND")?;
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(std::io::stderr());
    Ok(command)
}

pub fn run(command: &mut Command, timeout: Duration) -> Result<Ending> {
    run_beside(command, timeout, std::thread::sleep)
}

/// Runs it while the host is watched.
pub fn watch(
    command: &mut Command,
    timeout: Duration,
    scope: &WatchOptions,
) -> Result<(Ending, Report)> {
    let mut watch = Watch::start(scope)?;
    let ending = run_beside(command, timeout, |time| watch.poll(time))?;
    Ok((ending, dropsleuth_core::diagnose(&watch.finish())))
}

fn run_beside(
    command: &mut Command,
    timeout: Duration,
    mut wait: impl FnMut(Duration),
) -> Result<Ending> {
    ensure!(!interrupt::requested(), "interrupted");
    let program = command.get_program().display().to_string();
    // In a group of its own, so that a script's children end with it.
    let child = command.process_group(0).spawn();
    let mut child = child.with_context(|| format!("cannot run {program}"))?;
    let start = Instant::now();
    while !interrupt::requested() && start.elapsed() < timeout {
        match child.try_wait()?.map(|status| status.code()) {
            None => wait(STEP),
            Some(Some(0)) => return Ok(Ending::Passed),
            Some(Some(code @ (126 | 127))) => {
                bail!("{program} ended with status {code}: it could not find or run a program")
            }
            Some(_) => return Ok(Ending::Failed),
        }
    }
    let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
    child.wait()?;
    ensure!(!interrupt::requested(), "interrupted");
    Ok(Ending::TimedOut)
}
