//! `dropsleuth bisect` and `diagnose --fail-on`.

mod commits;
mod offloads;
#[path = "../support/mod.rs"]
mod support;

use std::process::Command;

use dropsleuth_lab::{Link, Netns, needs_root, traffic};
use serde_json::json;
use support::load::with_load;
use support::{Outcome, command};

#[test]
fn the_queue_sweep_counts_each_cells_loss_and_finds_the_pattern() {
    needs_root!();
    let (netns, state) = (Netns::new("hv").unwrap(), tempfile::tempdir().unwrap());
    netns.ip("link add nic numrxqueues 4 numtxqueues 4 type veth peer wire").unwrap();
    let to = "127.0.0.1:9000".parse().unwrap();
    let socket = traffic::listen_udp_with_buffer(&netns, to, 4096).unwrap();
    let channels = || netns.run("ethtool -l nic").unwrap();
    let (before, mut truth) = (channels(), Vec::new());
    let mut sweep = command(["bisect", "queues", "--yes", "--json", "--no-trace", "--state-dir"]);
    sweep.arg(state.path()).args(["--nic", &format!("{}:nic", netns.name())]);
    let outcome = with_load(
        sweep.args(["--nic-queues", "1-3", "--tap-queues", "1-4"]),
        |variables| {
            let after = |text: &str, key| -> u64 {
                text.rsplit_once(key).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
            };
            let (nic, tap) =
                (after(&channels(), "RX:"), after(variables, "DROPSLEUTH_TAP_QUEUES="));
            let sent = if tap % nic == 0 { 1 } else { 10 * nic + tap };
            traffic::send_udp(&netns, to, sent, 1000).unwrap();
            let lost = sent - traffic::drain(&socket).unwrap();
            truth.push(json!({"nic_queues": nic, "tap_queues": tap, "lost": lost, "command_failed": false}));
            true
        },
    );
    let result = outcome.expect_status(0).json();
    assert_eq!((&result["cells"], truth.len()), (&json!(truth), 12));
    assert!(result["pattern"].as_str().unwrap().contains("a multiple of the NIC's"));
    assert_eq!(channels(), before);
}

#[test]
fn fail_on_gives_the_statuses_of_git_bisect_run() {
    needs_root!();
    let netns = Netns::new("app").unwrap();
    let status = |options: &str, succeeds: bool| {
        let mut diagnose = command(["diagnose", "--no-trace", "--netns", netns.name()]);
        let outcome = with_load(diagnose.args(options.split(' ')), |_| {
            traffic::send_udp(&netns, "127.0.0.1:9000".parse().unwrap(), 5, 100).unwrap();
            succeeds
        });
        outcome.status.unwrap()
    };
    assert_eq!(status("--fail-on udp-no-listener", false), 1);
    assert_eq!(status("--fail-on tap-queue-full", true), 0);
    assert_eq!(status("--fail-on tap-queue-full", false), 125);
    assert_eq!(status("--fail-on firewall-drop", true), 125);
    assert_eq!(status("--fail-on tap-queue-full --netns no-such-namespace", true), 125);
}
