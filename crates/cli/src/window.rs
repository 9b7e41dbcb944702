//! How long a command observes: for a duration, while `-- COMMAND` runs, or until Ctrl-C.

use std::ffi::OsString;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{Pid, Signal, kill_process};

use crate::interrupt;
use crate::output::warn;
use crate::redaction::Relay;

const STEP: Duration = Duration::from_millis(100);
const STEP_WITH_COMMAND: Duration = Duration::from_millis(20);
const GRACE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct WindowArgs {
    /// How long to watch, such as 30s or 5m [default: 10s, or until COMMAND exits]
    #[arg(short, long, value_name = "TIME", value_parser = parse_duration)]
    pub duration: Option<Duration>,

    /// Start this once watching has begun, and stop watching when it exits
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
}

/// Reads `10s`, `1.5s`, `2m 30s`, or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
    match seconds.or_else(|| humantime::parse_duration(text).ok()) {
        Some(duration) if duration.is_zero() => Err("it must be longer than zero".into()),
        Some(duration) if duration.as_secs() > u32::MAX.into() => Err("it is too long".into()),
        Some(duration) => Ok(duration),
        None => Err("write a time such as 500ms, 10s, 5m or 1h".into()),
    }
}

/// What a command adds to the user's [`WindowArgs`].
pub struct Window<'a> {
    /// Shown beside the progress bar; without it there is no bar.
    pub label: Option<&'a str>,
    /// Used when there is neither a duration nor a command. `None` runs until Ctrl-C.
    pub default: Option<Duration>,
    /// Standard output is taken by JSON, so the command's goes to standard error.
    pub json: bool,
}

impl WindowArgs {
    /// Starts the command and calls `step` until the window ends or `step` returns false.
    /// `step` may block for as long as it is told.
    pub fn run(&self, window: Window, step: impl FnMut(Duration) -> Result<bool>) -> Result<()> {
        self.run_checked(window, step).map(drop)
    }

    /// The same, and says whether the command, if there is one, ran to its end and succeeded.
    pub fn run_checked(
        &self,
        window: Window,
        mut step: impl FnMut(Duration) -> Result<bool>,
    ) -> Result<bool> {
        interrupt::catch();
        let mut child = self.spawn(window.json)?;
        let limit = self.duration.or(window.default.filter(|_| child.is_none()));
        let pace = if child.is_some() { STEP_WITH_COMMAND } else { STEP };
        // A bar would tear through the command's own output.
        let bar = match window.label.filter(|_| child.is_none()) {
            Some(label) => progress_bar(label, limit),
            None => ProgressBar::hidden(),
        };
        let start = Instant::now();
        while !interrupt::requested() && !child.as_mut().is_some_and(Running::has_exited) {
            let left = limit.map_or(pace, |limit| limit.saturating_sub(start.elapsed()));
            if left.is_zero() || !step(left.min(pace))? {
                break;
            }
            bar.set_position(start.elapsed().as_millis() as u64);
        }
        bar.finish_and_clear();
        Ok(child.as_mut().is_none_or(Running::has_succeeded))
    }

    fn spawn(&self, json: bool) -> Result<Option<Running>> {
        let Some((program, arguments)) = self.command.split_first() else { return Ok(None) };
        let spawned = Relay::spawn(Command::new(program).args(arguments), json);
        let (child, _relay) =
            spawned.with_context(|| format!("cannot run {}", program.display()))?;
        Ok(Some(Running { child, _relay }))
    }
}

fn progress_bar(label: &str, limit: Option<Duration>) -> ProgressBar {
    let template = match limit {
        Some(_) => "{msg} {bar:28.cyan/dim} {elapsed}  Ctrl-C reports now",
        None => "{msg} {spinner} {elapsed}  Ctrl-C reports now",
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    ProgressBar::new(limit.map_or(u64::MAX, |limit| limit.as_millis() as u64))
        .with_style(style.progress_chars("━╸─"))
        .with_message(label.to_owned())
}

/// The user's command, which never outlives the window.
struct Running {
    child: Child,
    _relay: Relay,
}

impl Running {
    fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    fn has_succeeded(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(Some(status)) if status.success())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(Some(status)) = self.child.try_wait() {
            if !status.success() && !interrupt::requested() {
                warn(&format!("the command failed ({status})"));
            }
            return;
        }
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        let asked = Instant::now();
        while !self.has_exited() && asked.elapsed() < GRACE {
            std::thread::sleep(STEP_WITH_COMMAND);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
