//! Hosts around one router, and probes that run on them.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use dropsleuth_lab::{Family, Link, Netns};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Outcome, command};

pub const TOKEN: Option<&str> = Some("the tests' token");

pub struct Star {
    /// Its device towards host `n` is `to{n}`.
    pub router: Netns,
    pub hosts: Vec<Host>,
}

pub struct Host {
    pub netns: Netns,
    pub address: String,
}

/// Ends its process when dropped.
pub struct Serving(Child);

impl Star {
    pub fn new(family: Family, hosts: u8) -> Self {
        let router = Netns::new("router").unwrap();
        router.forward().unwrap();
        let host = |index: u8| {
            let netns = Netns::new(&format!("host{index}")).unwrap();
            let link =
                Link::new(family, index + 1, (&netns, "eth0"), (&router, &format!("to{index}")))
                    .unwrap();
            netns.ip(&format!("route add default via {}", link.far.address)).unwrap();
            Host { netns, address: link.near.at(7007).to_string() }
        };
        let hosts = (0..hosts).map(host).collect();
        Self { router, hosts }
    }
}

pub fn start_in(netns: &Netns, mut command: Command) -> Child {
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    netns.enter(move || Ok(command.spawn()?)).unwrap()
}

pub fn finish(child: Child) -> Outcome {
    child.wait_with_output().unwrap().into()
}

impl Host {
    /// `line` is what follows `dropsleuth probe`.
    pub fn start(&self, token: Option<&str>, line: &str) -> Child {
        let mut command = command(["probe"].into_iter().chain(line.split(' ')));
        command.env("DROPSLEUTH_TOKEN", token.unwrap_or(""));
        start_in(&self.netns, command)
    }

    pub fn probe(&self, token: Option<&str>, line: &str) -> Outcome {
        finish(self.start(token, line))
    }

    /// Returns once the server listens.
    pub fn serve(&self, token: Option<&str>) -> Serving {
        let mut server =
            Serving(self.start(token, &format!("serve --listen {} --duration 3m", self.address)));
        let mut line = String::new();
        BufReader::new(server.0.stderr.take().unwrap()).read_line(&mut line).unwrap();
        assert!(line.starts_with("Listening"), "{line}");
        server
    }

    pub fn wait_for_connections(&self, least: usize) {
        let established =
            || Ok(self.netns.run("ss -Htn state established")?.lines().count() >= least);
        dropsleuth_lab::wait_until("the probe has connected", established).unwrap();
    }
}

impl Serving {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Replaces the namespace's rules with ones that drop what these expressions match.
pub fn drop_at(netns: &Netns, hook: &str, matches: &[&str]) {
    let rules: String = matches.iter().map(|matched| format!("{matched} counter drop\n")).collect();
    let chain = format!("chain c {{ type filter hook {hook} priority 0\n{rules} }}");
    netns.nft(&format!("flush ruleset\ntable inet t {{ {chain}\n}}")).unwrap();
}

/// What the namespace's first rule has dropped.
pub fn dropped(netns: &Netns) -> u64 {
    let rules = netns.run("nft list ruleset").unwrap();
    rules.split("counter packets ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
}
