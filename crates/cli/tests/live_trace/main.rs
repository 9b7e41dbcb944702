//! `trace` as a user runs it. The truth is what was sent minus what was read.

mod branches;
mod drops;
mod paths;
#[path = "../support/mod.rs"]
mod support;

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use dropsleuth_lab::{FAULTS, Lab, Link, Netns};
use serde_json::Value;
use support::{Outcome, command};

/// A running `trace` of some namespaces. It ends when its standard input is closed.
struct Tracing(Child);

impl Tracing {
    /// Returns once it traces. The arguments are split at spaces, and must ask for JSON.
    fn start<'a>(namespaces: impl IntoIterator<Item = &'a Netns>, arguments: &str) -> Self {
        let mut child = command(["trace"])
            .args(namespaces.into_iter().flat_map(|netns| ["--netns", netns.name()]))
            .args(arguments.split(' '))
            .args(["--", "sh", "-c", "echo begun >&2; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut said, mut stderr) =
            (String::new(), BufReader::new(child.stderr.as_mut().unwrap()));
        while !said.ends_with("begun\n") {
            assert_ne!(stderr.read_line(&mut said).unwrap(), 0, "it did not start: {said}");
        }
        Self(child)
    }

    fn finish(self) -> Outcome {
        self.0.wait_with_output().unwrap().into()
    }
}

fn pair() -> (Netns, Netns, Link) {
    let (client, server) = (Netns::new("client").unwrap(), Netns::new("server").unwrap());
    let link = Link::ipv4(1, (&client, "eth0"), (&server, "eth0")).unwrap();
    (client, server, link)
}

/// The report on one of the lab's faults, and how many packets it lost.
fn trace_fault(name: &str, arguments: &str) -> (Value, u64) {
    let fault = FAULTS.iter().find(|fault| fault.name == name).expect("the lab has this fault");
    let mut lab = Lab::set_up(&[fault]).unwrap();
    let tracing = Tracing::start(lab.namespaces().map(|(_, netns)| netns), arguments);
    lab.provoke().unwrap();
    let report = tracing.finish().json();
    (report, lab.truth().unwrap().iter().map(|truth| truth.lost).sum())
}

#[track_caller]
fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap_or_else(|| panic!("{list} is no list"))
}

/// The events of one type in a namespace. Drops that tell none may be another test's.
fn events<'a>(report: &'a Value, type_: &str) -> Vec<&'a Value> {
    let all = items(&report["trace"]["events"]).iter();
    all.filter(|event| event["type"] == type_ && event["netns"].is_string()).collect()
}

/// The sum of one column of the totals, for the same drops as [`events`].
fn total(report: &Value, column: &str) -> u64 {
    let totals = items(&report["trace"]["totals"]).iter();
    totals.filter(|total| total["netns"].is_string()).flat_map(|total| total[column].as_u64()).sum()
}

fn is_unchecked(report: &Value, words: &str) -> bool {
    items(&report["unchecked"]).iter().any(|gap| gap["what"].as_str().unwrap().contains(words))
}

/// The ids of the BPF programs that a process has attached.
fn attached_programs(pid: u32) -> Vec<u32> {
    let files = std::fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().flatten();
    let infos = files.flat_map(|file| std::fs::read_to_string(file.path()));
    let links = infos.filter(|info| info.contains("link_type:"));
    links.flat_map(|info| info.split_once("prog_id:\t")?.1.lines().next()?.parse().ok()).collect()
}

fn is_loaded(program: u32) -> bool {
    libbpf_rs::Program::fd_from_id(program).is_ok()
}
