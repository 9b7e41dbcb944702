//! The receive buffer of another process's open UDP socket.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dropsleuth_core::plan::Value;
use rustix::io::Errno;
use rustix::net::{SocketType, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::Gone;
use crate::collect::files;

pub fn buffer(pid: u32, inode: u64) -> Result<usize> {
    let bytes = sockopt::socket_recv_buffer_size(borrow(pid, inode)?)?;
    // The kernel doubles what it is given.
    match bytes % 2 {
        0 => Ok(bytes),
        _ => bail!(Gone(format!("its odd size, {bytes}, could not be put back"))),
    }
}

pub fn set_buffer(pid: u32, inode: u64, bytes: &Value) -> Result<()> {
    let request = bytes.number().and_then(|bytes| i32::try_from(bytes / 2).ok());
    let request = request.context("it is too large")? as usize;
    Ok(sockopt::set_socket_recv_buffer_size_force(borrow(pid, inode)?, request)?)
}

fn borrow(pid: u32, inode: u64) -> Result<OwnedFd> {
    let closed = || Gone("the socket was closed".to_owned());
    let descriptors = match files::numbered_entries(format!("/proc/{pid}/fd")) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => bail!(closed()),
        other => other?,
    };
    let name = format!("socket:[{inode}]");
    let is_it = |fd: &u32| {
        fs::read_link(format!("/proc/{pid}/fd/{fd}")).is_ok_and(|link| link == Path::new(&name))
    };
    let fd = descriptors.into_iter().find(is_it).ok_or_else(closed)?;
    if traffic_class(&pid.to_string()) != traffic_class("self") {
        bail!(Gone("taking it in hand would change its net_cls or net_prio cgroup".to_owned()));
    }
    let process = pidfd_open(Pid::from_raw(pid as i32).ok_or_else(closed)?, PidfdFlags::empty());
    let socket = match process.and_then(|p| pidfd_getfd(p, fd as i32, PidfdGetfdFlags::empty())) {
        Err(Errno::NOSYS) => bail!(Gone("reaching an open socket needs Linux 5.6".to_owned())),
        Err(Errno::SRCH | Errno::BADF) => bail!(closed()),
        other => other?,
    };
    ensure!(rustix::fs::fstat(&socket)?.st_ino == inode, closed());
    // TCP would stop sizing its buffer by itself, which could not be undone.
    ensure!(sockopt::socket_type(&socket)? == SocketType::DGRAM, "it is no datagram socket");
    Ok(socket)
}

/// The marks that a socket takes from whoever receives a copy of it. Most groups have none.
fn traffic_class(process: &str) -> Vec<String> {
    let groups = files::read(format!("/proc/{process}/cgroup")).unwrap_or_default();
    let marks = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let read = |file| files::read(format!("/sys/fs/cgroup/{controllers}{path}/{file}")).ok();
        controllers.contains("net_").then(|| ["net_cls.classid", "net_prio.ifpriomap"].map(read))
    });
    marks.flatten().flatten().collect()
}
