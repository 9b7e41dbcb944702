//! Waiting for conditions, and giving up when the user does.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

/// Generous, because it is only ever reached when something is broken, and guests are slow.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

static STOP: OnceLock<Box<dyn Fn() -> bool + Send + Sync>> = OnceLock::new();

/// Makes all of the lab's work fail once `requested` says so, which unwinds it and cleans up.
pub fn stop_when(requested: impl Fn() -> bool + Send + Sync + 'static) {
    let _ = STOP.set(Box::new(requested));
}

pub(crate) fn unless_stopped() -> Result<()> {
    ensure!(!STOP.get().is_some_and(|requested| requested()), "interrupted");
    Ok(())
}

/// Polls until `done`. The error reads "gave up waiting until `what`".
pub fn wait_until(what: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !done()? {
        unless_stopped()?;
        if start.elapsed() > PATIENCE {
            bail!("gave up waiting until {what}");
        }
        std::thread::sleep((start.elapsed() / 4).min(LONGEST_PAUSE));
    }
    Ok(())
}
