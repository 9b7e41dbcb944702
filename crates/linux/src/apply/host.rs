//! Settings in the kernel's small files, and irqbalance.

use std::fmt::Display;
use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use dropsleuth_core::plan::{Sysctl, Value};
use rustix::process::{Pid, Signal, kill_process};

use super::Gone;
use super::threads::Stat;
use crate::collect::files;

const TIME_TO_STOP: Duration = Duration::from_secs(5);

pub fn read(file: &Path) -> Result<String> {
    match files::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!(Gone("this kernel or device does not have it".to_owned()))
        }
        other => Ok(other?.trim().to_owned()),
    }
}

pub fn write(file: &Path, value: &impl Display) -> Result<()> {
    let mut file = fs::File::options().write(true).open(file)?;
    Ok(file.write_all(format!("{value}\n").as_bytes())?)
}

fn sysctl_file(sysctl: &Sysctl) -> PathBuf {
    Path::new("/proc/sys").join(sysctl.name.replace('.', "/"))
}

pub fn read_sysctl(sysctl: &Sysctl) -> Result<String> {
    read(&sysctl_file(sysctl))
}

pub fn write_sysctl(sysctl: &Sysctl, value: &Value) -> Result<()> {
    write(&sysctl_file(sysctl), value)
}

pub fn governor_file(cpu: u32) -> PathBuf {
    format!("/sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_governor").into()
}

pub fn irq_file(irq: u32, name: &str) -> Result<PathBuf> {
    match read(format!("/sys/kernel/irq/{irq}/actions").as_ref())? {
        found if found == name => Ok(format!("/proc/irq/{irq}/smp_affinity_list").into()),
        found => bail!(Gone(format!("that interrupt belongs to {found:?} now"))),
    }
}

fn irqbalance() -> Result<(u32, Stat)> {
    let mut all = files::numbered_entries("/proc")?.filter_map(|pid| Some((pid, Stat::of(pid)?)));
    let found = all.find(|(_, stat)| stat.name == "irqbalance" && stat.state != 'Z');
    found.ok_or_else(|| Gone("irqbalance is not running".to_owned()).into())
}

pub fn irqbalance_runs() -> Result<bool> {
    Ok(irqbalance()?.1.state != 'T')
}

/// Pausing it needs no service manager, and undoing that leaves it just as it was.
pub fn run_irqbalance(run: bool) -> Result<()> {
    let pid = Pid::from_raw(irqbalance()?.0 as i32).context("it has no pid")?;
    kill_process(pid, if run { Signal::CONT } else { Signal::STOP })?;
    let asked = Instant::now();
    while irqbalance_runs()? != run && asked.elapsed() < TIME_TO_STOP {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
