//! `diagnose`, `analyze` and `explain` as a user runs them. The faults themselves are in `lab.rs`.

mod support;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};

use dropsleuth_core::report::{Cause, Severity};
use dropsleuth_lab::{Link, Netns, needs_root, traffic};
use rustix::process::{Pid, Signal, kill_process};
use support::{Outcome, command, dropsleuth, only_finding};

const NOBODY: u32 = 65534;

/// Starts `diagnose`, and returns once it watches. It ends when its standard input is closed.
fn watching(arguments: &[&str]) -> Child {
    let mut child = command(["diagnose", "--json"].iter().chain(arguments))
        .args(["--", "sh", "-c", "echo watching; exec cat"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut line = String::new();
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "watching\n", "with --json, the command's output goes to standard error");
    child
}

fn finish(child: Child) -> Outcome {
    child.wait_with_output().unwrap().into()
}

fn pair() -> (Netns, Netns, Link) {
    let (client, server) = (Netns::new("client").unwrap(), Netns::new("server").unwrap());
    let link = Link::ipv4(1, (&client, "eth0"), (&server, "eth0")).unwrap();
    (client, server, link)
}

#[test]
fn only_the_window_and_the_chosen_namespace_count() {
    needs_root!();
    let (client, server, link) = pair();
    traffic::send_udp(&client, link.far.at(9), 30, 64).unwrap();
    let child = watching(&["--netns", server.name()]);
    traffic::send_udp(&client, link.far.at(9), 12, 64).unwrap();
    traffic::send_udp(&server, link.near.at(9), 5, 64).unwrap();
    let report = finish(child).expect_status(1).report();
    let finding = only_finding(&report, Cause::UDP_NO_LISTENER);
    assert_eq!((finding.packets, finding.place.netns.as_deref()), (Some(12), Some(server.name())));
}

#[test]
fn ctrl_c_reports_and_saves_what_there_is_and_ignore_makes_it_harmless() {
    needs_root!();
    let (client, server, link) = pair();
    let folder = tempfile::tempdir().unwrap();
    let saved = folder.path().join("saved").display().to_string();
    let mut child = watching(&["--netns", server.name(), "--save", &saved]);
    let _keeps_the_command_running = child.stdin.take();
    traffic::send_udp(&client, link.far.at(9), 12, 64).unwrap();
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let live = finish(child).expect_status(1).report();
    assert_eq!(only_finding(&live, Cause::UDP_NO_LISTENER).packets, Some(12));
    assert_eq!(dropsleuth(["analyze", "--json", &saved]).expect_status(1).report(), live);

    let ignored =
        dropsleuth(["analyze", "--json", "--ignore", "udp-no-listener", &saved]).expect_status(0);
    assert_eq!(
        only_finding(&ignored.report(), Cause::UDP_NO_LISTENER).severity,
        Severity::Harmless
    );
    assert!(!dropsleuth(["analyze", &saved]).stdout.contains('\x1b'), "no colour in a pipe");
}

#[test]
fn loss_on_a_device_that_came_and_went_is_kept() {
    needs_root!();
    let (client, server) = (Netns::new("client").unwrap(), Netns::new("server").unwrap());
    let child = watching(&["--netns", client.name(), "--netns", server.name()]);
    let link = Link::ipv4(1, (&client, "eth0"), (&server, "brief0")).unwrap();
    server
        .nft("table ip t { chain c { type filter hook input priority 0; policy drop; }; }")
        .unwrap();
    traffic::send_udp(&client, link.far.at(9), 21, 64).unwrap();
    drop((client, server));
    let report = finish(child).expect_status(1).report();
    let finding = only_finding(&report, Cause::FIREWALL_DROP);
    assert_eq!((finding.packets, finding.place.device.as_deref()), (Some(21), Some("brief0")));
}

#[test]
fn without_root_it_uses_counters_and_says_what_it_missed() {
    needs_root!();
    let alone = Netns::new("alone").unwrap();
    // The checkout may be out of an ordinary user's reach.
    let binary = fs::File::open(support::BINARY).unwrap();
    let run = || {
        let mut as_nobody = std::process::Command::new("/proc/self/fd/0");
        as_nobody.args(["diagnose", "--json", "--netns", "/proc/self/ns/net", "--", "bash", "-c"]);
        as_nobody.arg("for i in 1 2 3; do echo > /dev/udp/127.0.0.1/9; done");
        Ok(Outcome::of(as_nobody.stdin(binary).uid(NOBODY).gid(NOBODY)))
    };
    let report = alone.enter(run).unwrap().expect_status(1).report();
    assert_eq!(only_finding(&report, Cause::UDP_NO_LISTENER).packets, Some(3));
    let is_tracing = |gap: &dropsleuth_core::report::Unchecked| {
        gap.what.contains("firewall") && gap.needs.contains("root")
    };
    assert!(report.unchecked.iter().any(is_tracing), "{:?}", report.unchecked);
}

#[test]
fn bad_arguments_are_named() {
    dropsleuth(["diagnose", "--netns", "no-such-netns"]).expect_refusal("no-such-netns");
    dropsleuth(["diagnose", "--duration", "soon"]).expect_refusal("soon");
    dropsleuth(["diagnose", "--frobnicate"]).expect_refusal("--frobnicate");
    dropsleuth(["diagnose", "--save", "/no/such/folder/x"]).expect_refusal("/no/such/folder");
    dropsleuth(["diagnose", "--no-trace", "--netns", "/proc/self/ns/net", "--", "no-such-program"])
        .expect_refusal("no-such-program");
    dropsleuth(["analyze", "no-such-file"]).expect_refusal("no-such-file");
    dropsleuth(["explain", "tap-full"]).expect_refusal("tap-queue-full");
}

#[test]
fn the_causes_page_is_what_the_rules_say() {
    assert!(
        dropsleuth(["explain", "tap-queue-full"]).expect_status(0).stdout.contains("txqueuelen")
    );
}
