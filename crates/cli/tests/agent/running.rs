//! An agent in the background, and a small network for it to watch.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use dropsleuth_lab::{Link, Netns, traffic, wait_until};

use crate::support::{Outcome, command, dropsleuth};

pub struct Agent {
    pub child: Child,
    pub url: String,
    /// Standard error after the start.
    pub log: Arc<Mutex<String>>,
}

pub fn agent_command(state: &Path, netns: &[&Netns]) -> Command {
    let mut agent =
        command(["agent", "--listen", "127.0.0.1:0", "--interval", "100ms", "--state-dir"]);
    agent.arg(state).args(netns.iter().flat_map(|netns| ["--netns", netns.name()]));
    agent.env_remove("DROPSLEUTH_TOKEN");
    agent
}

impl Agent {
    pub fn watching(state: &Path, netns: &[&Netns]) -> Self {
        Self::start(&mut agent_command(state, netns))
    }

    /// Returns once it watches.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let log = Arc::new(Mutex::new(String::new()));
        let kept = log.clone();
        let keep = move |line: &String| *kept.lock().unwrap() += &format!("{line}\n");
        let url = lines
            .by_ref()
            .inspect(&keep)
            .find_map(|line| Some(line.split_once("serving ")?.1.split(';').next()?.to_owned()));
        let url = url.unwrap_or_else(|| panic!("the agent did not start: {}", log.lock().unwrap()));
        std::thread::spawn(move || lines.for_each(|line| keep(&line)));
        Self { child, url, log }
    }

    pub fn connect(&self) -> TcpStream {
        TcpStream::connect(self.url.split_once("://").unwrap().1).unwrap()
    }

    /// The status and the body of the answer to these bytes.
    pub fn exchange(&self, request: &str) -> (u16, String) {
        let (mut stream, mut answer) = (self.connect(), String::new());
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), body.to_owned())
    }

    pub fn get(&self, path: &str) -> String {
        let (status, body) =
            self.exchange(&format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n"));
        assert_eq!(status, 200, "{body}");
        body
    }

    /// The sum of the series that begin with `dropsleuth_` and this.
    pub fn metric(&self, start: &str) -> f64 {
        let page = self.get("/metrics");
        let series = page.lines().filter(|line| line.starts_with(&format!("dropsleuth_{start}")));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Waits until all that has happened so far has been read.
    pub fn catch_up(&self) {
        let ticks = self.metric("ticks_total");
        wait_until("the agent has ticked", || Ok(self.metric("ticks_total") >= ticks + 2.0))
            .unwrap();
    }
}

/// With SIGKILL.
impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn history(state: &Path, more: &[&str]) -> Outcome {
    dropsleuth(["history", "--state-dir", state.to_str().unwrap()].iter().chain(more))
}

/// A server that can be made to lose packets.
pub struct Scene {
    pub link: Link,
    pub server: Netns,
    pub state: tempfile::TempDir,
}

impl Scene {
    pub fn new(device: &str) -> Self {
        let (client, server) = (Netns::new("client").unwrap(), Netns::new("server").unwrap());
        let link = Link::ipv4(1, (&client, "eth0"), (&server, "eth0")).unwrap();
        if device != "eth0" {
            server
                .ip(&format!(
                    "link set eth0 down\nlink set eth0 name {device}\nlink set {device} up"
                ))
                .unwrap();
            link.near.wait_until_up().unwrap();
        }
        Self { link, server, state: tempfile::tempdir().unwrap() }
    }

    pub fn command(&self) -> Command {
        agent_command(self.state.path(), &[&self.server])
    }

    /// Overflows a socket, and gives what was sent and not received.
    pub fn burst(&self) -> u64 {
        let to = self.link.far.at(9000);
        let socket = traffic::listen_udp_with_buffer(&self.server, to, 16 << 10).unwrap();
        traffic::send_udp(&self.link.near.netns, to, 500, 1000).unwrap();
        500 - traffic::drain(&socket).unwrap()
    }
}
