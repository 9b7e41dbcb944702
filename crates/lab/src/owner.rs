//! A process that holds a socket or a tap and never reads from it.

use std::os::fd::OwnedFd;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::{Netns, program};

/// Stands for the stalled application. It is not the sender, so a diagnosis that blames the
/// running process names the wrong pid.
#[derive(Debug)]
pub struct Owner(Child);

impl Owner {
    /// Hands `file` to an idle `cat`, which ends with this process even if that is killed.
    pub fn of(netns: &Netns, file: impl Into<OwnedFd>) -> Result<Self> {
        let mut command = program::command("cat")?;
        command.stdin(Stdio::piped()).stdout(file.into()).stderr(Stdio::null());
        netns.enter(move || Ok(Self(command.spawn().context("cannot start `cat`")?)))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// A copy of the file, to read what has queued up.
    pub fn borrow_file(&self) -> Result<OwnedFd> {
        const STANDARD_OUTPUT: i32 = 1;
        pidfd_open(Pid::from_child(&self.0), PidfdFlags::empty())
            .and_then(|process| pidfd_getfd(process, STANDARD_OUTPUT, PidfdGetfdFlags::empty()))
            .context("cannot take a file back from its holder (the lab needs Linux 5.6 or later)")
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
