//! The test that tells a good path from a bad one: the user's command, or a bulk transfer.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dropsleuth_core::text::bit_rate;
use dropsleuth_linux::netns::NetnsHandle;
use dropsleuth_probe::Key;
use dropsleuth_probe::client::Session;
use dropsleuth_probe::client::bulk::{self, Way};

use crate::commands::probe::{load_key, resolve};
use crate::interrupt;
use crate::token::TokenArgs;
use crate::trial::{self, Ending};
use crate::window::parse_duration;

/// Offloads only ever help a sound path, so one that is this much faster without them is broken.
const LEAST_CONTRAST: f64 = 3.0;
/// A path with less than this part of its best rate is broken, however slow its worst is.
const LEAST_SHARE: f64 = 0.125;

#[derive(clap::Args)]
pub struct TestArgs {
    /// Test with `probe bulk` against this `probe serve`, in place of a COMMAND
    #[arg(long, value_name = "ADDR:PORT", conflicts_with = "command")]
    bulk: Option<String>,

    /// With --bulk: send from this namespace
    #[arg(long, value_name = "NETNS", requires = "bulk")]
    from: Option<String>,

    /// With --bulk: how long each transfer takes, half in each direction
    #[arg(short, long, value_name = "TIME", default_value = "4s", value_parser = parse_duration)]
    duration: Duration,

    #[command(flatten)]
    token: TokenArgs,

    /// A COMMAND that takes longer is run again, and counts as failed if it hangs twice
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse_duration)]
    timeout: Duration,

    /// The test: it exits with 0 when the path is good
    #[arg(last = true, value_name = "COMMAND", required_unless_present = "bulk")]
    command: Vec<OsString>,
}

pub enum Test {
    Command(Command, Duration),
    Bulk(Transfer),
}

pub struct Transfer {
    from: NetnsHandle,
    server: SocketAddr,
    key: Option<Key>,
    time: Duration,
    /// The least rate of a good path, in bits a second.
    threshold: f64,
    /// The rates with all offloads off and on, until the search has asked for them.
    measured: [Option<f64>; 2],
}

impl TestArgs {
    pub fn test(&self) -> Result<Test> {
        let Some(server) = &self.bulk else {
            return Ok(Test::Command(trial::command(&self.command)?, self.timeout));
        };
        let from = self.from.as_deref().map_or(Ok(NetnsHandle::current()?), NetnsHandle::open)?;
        let (server, key, time) = (resolve(server)?, load_key(&self.token)?, self.duration);
        Ok(Test::Bulk(Transfer { from, server, key, time, threshold: 0.0, measured: [None; 2] }))
    }
}

impl Test {
    /// Learns what a good rate is. `switch_all` turns every offload on or off.
    pub fn calibrate(&mut self, mut switch_all: impl FnMut(bool) -> Result<()>) -> Result<()> {
        let Test::Bulk(transfer) = self else { return Ok(()) };
        let bad = transfer.rate().unwrap_or(0.0);
        switch_all(false)?;
        let good = transfer.rate()?;
        ensure!(
            good > bad * LEAST_CONTRAST,
            "these devices' offloads are not to blame: the path carries {} with them, {} without",
            bit_rate(bad),
            bit_rate(good)
        );
        transfer.threshold = (good * bad).sqrt().max(good * LEAST_SHARE);
        transfer.measured = [Some(good), Some(bad)];
        Ok(())
    }

    /// How it ended, and what to add to the trial's line. `all` is set when the offloads are
    /// all on or all off.
    pub fn run(&mut self, all: Option<bool>) -> Result<(Ending, String)> {
        match self {
            Test::Command(command, timeout) => Ok((trial::run(command, *timeout)?, String::new())),
            Test::Bulk(transfer) => {
                let known = all.and_then(|on| transfer.measured[usize::from(on)].take());
                // The server has answered before, so a failure now is the path's.
                let rate = known.unwrap_or_else(|| transfer.rate().unwrap_or(0.0));
                ensure!(!interrupt::requested(), "interrupted");
                let ending =
                    if rate >= transfer.threshold { Ending::Passed } else { Ending::Failed };
                Ok((ending, format!(" ({})", bit_rate(rate))))
            }
        }
    }
}

impl Transfer {
    /// That of the slower direction.
    fn rate(&self) -> Result<f64> {
        let ways = vec![Way::Up, Way::Down];
        let options = bulk::Options { streams: 1, ways, bits_per_second: None };
        let transfer = || {
            let session = Session::open(self.server, self.key.as_ref(), self.time, None)
                .with_context(|| format!("the probe server at {} is unreachable", self.server))?;
            bulk::run(session, &options, &interrupt::requested)
        };
        let outcome = self.from.run(transfer)?;
        ensure!(!interrupt::requested(), "interrupted");
        let rates = outcome?.0.directions.into_iter().map(|way| way.bits_per_second);
        Ok(rates.reduce(f64::min).unwrap_or(0.0))
    }
}
