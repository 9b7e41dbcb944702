//! Throw-away namespaces and processes.

use std::io::{BufRead, BufReader};
use std::net::UdpSocket;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use dropsleuth_core::model::{Device, Namespace, NetnsId, Snapshot};
use dropsleuth_linux::collect::Collector;
use dropsleuth_linux::netns::NetnsHandle;

/// A named namespace with its loopback up, deleted when dropped.
pub struct Netns {
    pub name: String,
    pub id: NetnsId,
}

impl Netns {
    /// `None`, and a note that the test is skipped, without root.
    pub fn new() -> Option<Self> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        if dropsleuth_lab::skip_without_root() {
            return None;
        }
        let name =
            format!("collect-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        output(Command::new("ip").args(["netns", "add", &name]));
        let netns = Self { id: NetnsHandle::open(&name).unwrap().id(), name };
        netns.sh("ip link set lo up; echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6");
        Some(netns)
    }

    pub fn sh(&self, script: &str) -> String {
        output(Command::new("ip").args(["netns", "exec", &self.name, "sh", "-ec", script]))
    }

    pub fn json(&self, script: &str) -> serde_json::Value {
        serde_json::from_str(&self.sh(script)).unwrap()
    }

    /// Starts a Python program inside, and waits for the first line that it prints.
    pub fn python(&self, program: &str) -> (Running, String) {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name, "python3", "-uc", program]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let running = Running(child);
        assert!(!line.is_empty(), "failed: {program}");
        (running, line.trim().to_owned())
    }

    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        NetnsHandle::open(&self.name).unwrap().run(work).unwrap()
    }

    pub fn send(&self, to: &str, count: usize) {
        let from = if to.starts_with('[') { "[::]:0" } else { "0.0.0.0:0" };
        let socket = self.run(|| UdpSocket::bind(from).unwrap());
        for _ in 0..count {
            socket.send_to(&[0; 1000], to).unwrap();
        }
    }

    /// Where socket diagnostics are modules, `ss` loads them; the collector never does.
    pub fn collector_with_sockets(&self) -> Collector {
        self.sh("ss -tua");
        self.collector()
    }

    pub fn collector(&self) -> Collector {
        Collector::new(std::slice::from_ref(&self.name)).unwrap()
    }

    pub fn within<'a>(&self, snapshot: &'a Snapshot) -> &'a Namespace {
        let found = snapshot.namespaces.iter().find(|namespace| namespace.id == self.id);
        found.unwrap_or_else(|| panic!("no {}: {:?}", self.name, snapshot.unchecked))
    }

    pub fn device<'a>(&self, snapshot: &'a Snapshot, name: &str) -> &'a Device {
        self.within(snapshot).devices.iter().find(|device| device.name == name).unwrap()
    }

    pub fn delete_name(&self) {
        let _ = Command::new("ip").args(["netns", "del", &self.name]).output();
    }
}

impl Drop for Netns {
    fn drop(&mut self) {
        self.delete_name();
    }
}

/// A program that, like its children, ends when its input does.
pub struct Running(Child);

impl Running {
    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
