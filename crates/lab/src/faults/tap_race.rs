//! Two CPUs feed one macvtap ring that is never more than a few percent full.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use dropsleuth_core::report::Cause;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Flows;
use super::tap::open_macvtap;
use crate::flow::{Flow, SERVICE};
use crate::site::Site;
use crate::{Expected, Port, Unsupported, program, traffic};

const RING: u32 = 1000;
const READ_EVERY: u64 = 16;
/// Packets from each CPU between two counts of what is missing.
const ROUND: u64 = 2048;
const ENOUGH_LOST: u64 = 5;
const LONGEST: Duration = Duration::from_secs(100);

pub fn racy(site: &mut Site) -> Flows {
    let module = RacyModule::load()?;
    let (client, guest, file) = open_macvtap(site, RING)?;
    site.keep(module);
    let expected = Expected::at_device(Cause::TAP_PHANTOM_FULL, &guest);
    // Counters cannot tell this from a ring that was full.
    feed(client, guest, file, Some(expected.without_tracing_only(Cause::TAP_QUEUE_FULL)), u64::MAX)
}

pub fn stock(site: &mut Site) -> Flows {
    let (client, guest, file) = open_macvtap(site, RING)?;
    feed(client, guest, file, None, 8)
}

fn feed(client: Port, guest: Port, file: File, expected: Option<Expected>, rounds: u64) -> Flows {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<usize> =
        (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(2).collect();
    if cpus.len() < 2 {
        bail!(Unsupported("it needs two CPUs".into()));
    }
    rustix::io::ioctl_fionbio(&file, true)?;
    let reader = Arc::new(Reader { file, taken: AtomicU64::new(0) });
    let counter = Arc::clone(&reader);
    let send = move || {
        let (mut sent, start) = (0, Instant::now());
        for _ in 0..rounds {
            thread::scope(|scope| {
                let (client, guest, reader) = (&client, &guest, &*reader);
                let spawn = |&cpu| scope.spawn(move || round(cpu, client, guest, reader));
                let producers: Vec<_> = cpus.iter().map(spawn).collect();
                producers.into_iter().try_for_each(|producer| {
                    producer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
            })?;
            sent += 2 * ROUND;
            if sent >= reader.empty()? + ENOUGH_LOST || start.elapsed() > LONGEST {
                break;
            }
        }
        Ok(sent)
    };
    Ok(vec![Flow { expected, send: Box::new(send), receive: Box::new(move || counter.empty()) }])
}

fn round(cpu: usize, client: &Port, guest: &Port, reader: &Reader) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only)?;
    let socket = traffic::udp_sender(&client.netns, guest.at(SERVICE))?;
    socket.connect(guest.at(SERVICE))?;
    traffic::burst(&client.netns, ROUND, |index| {
        socket.send(&[0])?;
        if index % READ_EVERY == 0 {
            reader.empty()?;
        }
        Ok(())
    })
}

struct Reader {
    file: File,
    taken: AtomicU64,
}

impl Reader {
    /// Reads what is queued, and tells how many packets were ever read.
    fn empty(&self) -> Result<u64> {
        loop {
            match (&self.file).read(&mut [0; 128]) {
                Ok(_) => self.taken.fetch_add(1, Ordering::Relaxed),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(self.taken.load(Ordering::Relaxed));
                }
                Err(error) => return Err(error).context("cannot read the macvtap"),
            };
        }
    }
}

/// Stands in for the kernel's own tap module until it is dropped.
struct RacyModule;

impl RacyModule {
    const UNLOAD: &str = "modprobe --remove macvtap tap";

    fn load() -> Result<Self> {
        let Some(path) = std::env::var_os("DROPSLEUTH_RACY_TAP") else {
            bail!(Unsupported("it needs a module with the race; see scripts/racy-tap.sh".into()))
        };
        program::run(Self::UNLOAD, "")?;
        if !program::command("insmod")?.arg(&path).status()?.success() {
            bail!("cannot load {}", path.display());
        }
        Ok(Self)
    }
}

impl Drop for RacyModule {
    fn drop(&mut self) {
        let _ = program::run(Self::UNLOAD, "");
    }
}
