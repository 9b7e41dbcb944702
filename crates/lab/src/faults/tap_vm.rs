//! A real QEMU behind a tap, whose guest is paused.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::process::{Child, Stdio};

use anyhow::{Context, Result, bail, ensure};
use dropsleuth_core::report::Cause;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::Flows;
use super::tap::bridge_to;
use crate::flow::{Flow, SERVICE, datagrams};
use crate::site::Site;
use crate::{Expected, Port, Unsupported, program, traffic, wait_until};

const QEMU: &str = "qemu-system-x86_64";
const NAME: &str = "web-3";

pub fn paused(site: &mut Site, vhost: bool) -> Flows {
    if program::command(QEMU).is_err() {
        bail!(Unsupported(format!("it needs `{QEMU}`")));
    }
    if vhost && fs::File::open("/dev/vhost-net").is_err() {
        bail!(Unsupported("it needs /dev/vhost-net".into()));
    }
    let subnet = site.subnet();
    let tap = site.port("server", "tap", subnet, 2)?;
    tap.netns.ip(&format!(
        "tuntap add dev {0} mode tap vnet_hdr\nlink set dev {0} txqueuelen 100 up",
        tap.device
    ))?;
    let qemu = Qemu::start(&tap, vhost)?;
    let client = bridge_to(site, &tap)?;
    // QEMU holds one packet for a paused guest, and reads no further until that is taken.
    wait_until("QEMU reads its tap", || {
        ensure!(fs::exists(format!("/proc/{}/fd/0", qemu.pid))?, "QEMU did not start");
        traffic::send_udp(&client.netns, tap.at(SERVICE), 1, 200)?;
        let devices = tap.netns.read("/proc/thread-self/net/dev")?;
        let row = devices.lines().find_map(|row| row.trim().strip_prefix(&tap.device));
        Ok(row.and_then(|row| row.split_whitespace().nth(10)).is_some_and(|read| read != "0"))
    })?;
    traffic::drain(qemu.borrow_tap()?)?;

    let mut expected = Expected::at_device(Cause::TAP_QUEUE_FULL, &tap)
        .saying("stopped taking packets")
        .saying(if vhost { "vhost thread" } else { "vCPU thread" });
    (expected.place.pid, expected.place.vm) = (Some(qemu.pid), Some(NAME.into()));
    let send = datagrams(&client.netns, tap.at(SERVICE), 450, 200)?;
    Ok(vec![Flow::new(expected, send, Box::new(move || traffic::drain(qemu.borrow_tap()?)))])
}

struct Qemu {
    /// Ends QEMU when its input closes, and so even if the lab is killed.
    shell: Child,
    pid: u32,
}

impl Qemu {
    fn start(tap: &Port, vhost: bool) -> Result<Self> {
        let mut command = program::command("sh")?;
        command.args([
            "-c",
            r#""$@" >/dev/null & echo $!; read -r _; kill -9 $!; wait"#,
            "sh",
            QEMU,
        ]);
        let vhost = if vhost { "on" } else { "off" };
        let options = format!(
            "-S -name guest={NAME},debug-threads=on -accel tcg,tb-size=8 -m 16 -nodefaults \
             -display none -device virtio-net-pci,netdev=n,romfile= \
             -netdev tap,id=n,ifname={},script=no,downscript=no,vhost={vhost}",
            tap.device
        );
        command.args(options.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = tap.netns.enter(move || Ok(command.spawn()?))?;
        let mut pid = String::new();
        BufReader::new(shell.stdout.take().context("no pipe")?).read_line(&mut pid)?;
        Ok(Self { shell, pid: pid.trim().parse().context("cannot start QEMU")? })
    }

    fn borrow_tap(&self) -> Result<OwnedFd> {
        let is_tap = |entry: &fs::DirEntry| {
            fs::read_link(entry.path()).is_ok_and(|file| file.ends_with("net/tun"))
        };
        let mut open = fs::read_dir(format!("/proc/{}/fd", self.pid))?.map_while(Result::ok);
        let number = open.find(is_tap).context("QEMU holds no tap")?.file_name();
        let process =
            pidfd_open(Pid::from_raw(self.pid as i32).context("no pid")?, PidfdFlags::empty())?;
        Ok(pidfd_getfd(process, number.to_string_lossy().parse()?, PidfdGetfdFlags::empty())?)
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.shell.wait();
    }
}
