//! Throw-away network namespaces.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Once};

use anyhow::{Context, Result, ensure};
use dropsleuth_core::model::NetnsId;
use dropsleuth_linux::netns::{self, NetnsHandle};
use rustix::mount::{UnmountFlags, unmount};

use crate::wait::unless_stopped;
use crate::{device, is_root, program};

const PREFIX: &str = "dslab-";

/// A namespace named `dslab-PID-N-ROLE`, removed when its last clone is dropped.
#[derive(Debug, Clone)]
pub struct Netns(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    handle: NetnsHandle,
    name: Name,
}

#[derive(Debug)]
struct Name(String);

impl Drop for Name {
    fn drop(&mut self) {
        remove(&self.0);
    }
}

impl Netns {
    /// A namespace that sends nothing of its own accord: IPv6 is off until a link asks for it.
    pub fn new(role: &str) -> Result<Self> {
        let netns = Self::with_autoconf(role)?;
        if netns.has_ipv6() {
            netns.sysctl("net.ipv6.conf.default.disable_ipv6", 1)?;
            netns.sysctl("net.ipv6.conf.default.addr_gen_mode", 1)?;
            netns.sysctl("net.ipv6.conf.default.router_solicitations", 0)?;
        }
        Ok(netns)
    }

    /// A namespace whose devices configure IPv6 by themselves, with the chatter that this brings.
    pub fn with_autoconf(role: &str) -> Result<Self> {
        static SWEEP: Once = Once::new();
        static SERIAL: AtomicU32 = AtomicU32::new(1);

        ensure!(is_root(), "the lab creates network namespaces, which needs root: use sudo");
        unless_stopped()?;
        SWEEP.call_once(|| {
            // Names with this pid were left by an earlier process that had the same one.
            remove_namespaces_of(|pid| pid == std::process::id());
            remove_stale_namespaces();
        });
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let name = Name(format!("{PREFIX}{}-{serial}-{role}", std::process::id()));
        program::run(&format!("ip netns add {}", name.0), "")?;
        let netns = Self(Arc::new(Shared { handle: NetnsHandle::open(&name.0)?, name }));
        // A new namespace inherits these from the host.
        netns.sysctl("net.ipv4.conf.all.rp_filter", 0)?;
        netns.sysctl("net.ipv4.conf.default.rp_filter", 0)?;
        netns.sysctl("net.ipv4.ip_forward", 0)?;
        device::set_up(&netns, "lo")?;
        Ok(netns)
    }

    /// As `ip netns` and `--netns` know it.
    pub fn name(&self) -> &str {
        &self.0.name.0
    }

    pub fn id(&self) -> NetnsId {
        self.0.handle.id()
    }

    /// Runs `work` on a thread inside. Sockets and processes that it creates stay inside.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        unless_stopped()?;
        self.0.handle.run(work).with_context(|| format!("cannot enter {}", self.name()))?
    }

    /// Runs a program inside and returns its output. The line is split at spaces, with no shell.
    pub fn run(&self, line: &str) -> Result<String> {
        self.enter(|| program::run(line, ""))
    }

    /// Runs `ip` commands, one a line and without the word `ip`.
    pub fn ip(&self, lines: &str) -> Result<String> {
        self.enter(|| program::run("ip -batch -", &format!("{lines}\n")))
    }

    /// Loads an nftables script.
    pub fn nft(&self, script: &str) -> Result<()> {
        self.enter(|| program::run("nft -f -", &format!("{script}\n")).map(drop))
    }

    /// Sets one of this namespace's own settings.
    pub fn sysctl(&self, key: &str, value: impl ToString) -> Result<()> {
        ensure!(key.starts_with("net."), "{key} does not belong to a network namespace");
        let value = value.to_string();
        self.enter(|| {
            fs::write(sysctl_path(key), &value)
                .with_context(|| format!("cannot set {key} to {value}"))
        })
    }

    /// Reads a file that differs by namespace, such as one under `/proc/thread-self/net`.
    pub fn read(&self, path: impl AsRef<Path> + Send) -> Result<String> {
        self.enter(move || {
            let path = path.as_ref();
            fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        })
    }

    /// Makes this namespace a router.
    pub fn forward(&self) -> Result<()> {
        if self.has_ipv6() {
            self.sysctl("net.ipv6.conf.all.forwarding", 1)?;
        }
        self.sysctl("net.ipv4.ip_forward", 1)
    }

    fn has_ipv6(&self) -> bool {
        sysctl_path("net.ipv6").exists()
    }
}

pub(crate) fn sysctl_path(key: &str) -> PathBuf {
    Path::new("/proc/sys").join(key.replace('.', "/"))
}

/// Removes the namespaces of labs that were killed before they could do it themselves.
pub fn remove_stale_namespaces() {
    remove_namespaces_of(|pid| !Path::new(&format!("/proc/{pid}")).exists());
}

fn remove_namespaces_of(is_gone: impl Fn(u32) -> bool) {
    for name in netns::names() {
        if creator(&name).is_some_and(&is_gone) {
            remove(&name);
        }
    }
}

fn creator(name: &str) -> Option<u32> {
    let (pid, rest) = name.strip_prefix(PREFIX)?.split_once('-')?;
    rest.split_once('-')?.0.parse::<u32>().ok()?;
    pid.parse().ok()
}

/// What `ip netns delete` does. Another lab's sweep may get there first, so errors mean nothing.
fn remove(name: &str) {
    let path = Path::new("/run/netns").join(name);
    let _ = unmount(&path, UnmountFlags::DETACH);
    let _ = fs::remove_file(&path);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_labs_own_names_have_a_creator() {
        assert_eq!(creator("dslab-4121-7-client"), Some(4121));
        assert_eq!(creator("dslab-2024-mine"), None);
        assert_eq!(creator("qrouter-4121-7-client"), None);
    }
}
