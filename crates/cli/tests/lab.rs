//! Every fault of the lab through the binary: the diagnosis must agree with the truth.

mod support;

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use dropsleuth_lab::{FAULTS, needs_root, wait_until};
use dropsleuth_linux::netns;
use rustix::process::{Pid, Signal, kill_process};
use support::faults::skip_fault;
use support::{Outcome, command, dropsleuth};

/// Runs every fault, and fails with the mistakes of all of them. `analyze` must find the same
/// in each saved recording.
fn check_every_fault(flags: &[&str], environment: &[(&str, &str)]) {
    let folder = tempfile::tempdir().unwrap();
    let mut failures = Vec::new();
    for fault in FAULTS.iter().filter(|fault| !fault.changes_host) {
        let recording = folder.path().join(fault.name);
        let mut run = command(["lab", "run", fault.name, "--check", "--json", "--save"]);
        let live = Outcome::of(run.arg(&recording).args(flags).envs(environment.iter().copied()));
        if live.stderr.contains("this host cannot") {
            skip_fault(fault, &live.stderr);
        } else if live.status != Some(0) {
            failures.push(format!("{}: {}", fault.name, live.stderr.trim()));
        } else {
            assert_eq!(live.json()["agrees"], true, "{}", fault.name);
            let saved = Outcome::of(command(["analyze", "--json"]).arg(&recording));
            assert_eq!(saved.report().findings, live.report().findings, "{}", fault.name);
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

#[test]
fn every_fault_with_tracing() {
    needs_root!();
    check_every_fault(&[], &[]);
}

#[test]
fn every_fault_from_counters() {
    needs_root!();
    check_every_fault(&["--no-trace"], &[]);
}

#[test]
fn every_fault_as_on_a_kernel_without_drop_reasons() {
    needs_root!();
    check_every_fault(&[], &[("DROPSLEUTH_WITHHOLD_REASONS", "1")]);
}

#[test]
fn faults_that_run_at_once_keep_their_own_counts() {
    needs_root!();
    let run = ["lab", "run", "tap-queue-full", "tap-queue-full", "no-route", "--check", "--json"];
    let outcome = dropsleuth(run).expect_status(0);
    let counts: Vec<_> = outcome.report().losses().map(|finding| finding.packets).collect();
    assert_eq!(counts, [Some(400), Some(400), Some(80)]);
    let truth = &outcome.json()["truth"][0];
    assert_eq!((&truth["sent"], &truth["received"]), (&500.into(), &100.into()));
    assert_eq!(truth["cause"], "tap-queue-full");
}

#[test]
fn a_command_sees_the_namespaces_after_the_loss() {
    needs_root!();
    let script =
        "ip netns exec $DROPSLEUTH_LAB_SERVER cat /sys/class/net/tap1/statistics/tx_dropped";
    let outcome = dropsleuth(["lab", "run", "tap-queue-full", "--", "sh", "-c", script]);
    let stdout = outcome.expect_status(0).stdout;
    assert!(stdout.starts_with("400\n"), "{stdout}");
    assert!(stdout.ends_with("The diagnosis agrees with the truth.\n"), "{stdout}");
}

fn namespaces_of(pid: u32) -> Vec<String> {
    let prefix = format!("dslab-{pid}-");
    netns::names().into_iter().filter(|name| name.starts_with(&prefix)).collect()
}

fn start(arguments: &[&str]) -> Child {
    command(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// A lab that has lost its packets and waits for Ctrl-C.
fn holding_lab() -> Child {
    let mut lab = start(&["lab", "run", "tap-queue-full", "--hold", "--no-trace", "--json"]);
    let mut lines = BufReader::new(lab.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains("until Ctrl-C")));
    assert_eq!(namespaces_of(lab.id()).len(), 2);
    lab
}

#[test]
fn a_signal_in_the_midst_of_work_leaves_nothing_behind() {
    needs_root!();
    for signal in [Signal::INT, Signal::TERM] {
        let lab = start(&["lab", "run", "--all"]);
        let pid = lab.id();
        wait_until("the lab is at work", || Ok(!namespaces_of(pid).is_empty())).unwrap();
        kill_process(Pid::from_child(&lab), signal).unwrap();
        Outcome::from(lab.wait_with_output().unwrap()).expect_refusal("interrupted");
        assert_eq!(namespaces_of(pid), [""; 0]);
    }
}

#[test]
fn ctrl_c_ends_a_hold_with_the_report() {
    needs_root!();
    let lab = holding_lab();
    let pid = lab.id();
    kill_process(Pid::from_child(&lab), Signal::INT).unwrap();
    let outcome = Outcome::from(lab.wait_with_output().unwrap()).expect_status(0);
    assert_eq!(outcome.json()["agrees"], true);
    assert_eq!(namespaces_of(pid), [""; 0]);
}

#[test]
fn the_next_lab_removes_what_a_killed_one_left() {
    needs_root!();
    let mut lab = holding_lab();
    lab.kill().unwrap();
    lab.wait().unwrap();
    dropsleuth(["lab", "run", "udp-no-listener", "--no-trace"]).expect_status(0);
    assert_eq!(namespaces_of(lab.id()), [""; 0]);
}

#[test]
fn host_wide_faults_are_marked_and_refused() {
    let list = dropsleuth(["lab", "list"]).expect_status(0).stdout;
    assert!(list.contains("softnet-backlog-full *") && !list.contains("healthy *"), "{list}");
    let mut run = command(["lab", "run", "softnet-backlog-full"]);
    Outcome::of(run.env_remove("DROPSLEUTH_DISPOSABLE_HOST"))
        .expect_refusal("DROPSLEUTH_DISPOSABLE_HOST=1");
}

#[test]
fn a_wrong_name_gets_the_closest_one() {
    dropsleuth(["lab", "run", "tap-que-full"]).expect_refusal("the closest is tap-queue-full,");
    dropsleuth(["lab", "run"]).expect_refusal("<FAULT>");
}
