//! What is on record after faults, crashes, a full disk and a restless host.

use std::fs;
use std::process::Command;

use dropsleuth_core::report::{Cause, Report};
use dropsleuth_lab::{Fault, Lab, Link, Netns, compare, needs_root, traffic, wait_until};

use crate::running::{Agent, Scene, agent_command, history};
use crate::support::files::SmallDisk;
use crate::support::{BINARY, dropsleuth, only_finding};

fn lost(report: &Report, cause: Cause) -> u64 {
    report.losses().filter(|finding| finding.cause == cause).flat_map(|it| it.packets).sum()
}

/// Under the shipped unit's capabilities, so that these are shown to be enough.
#[test]
fn lab_bursts_are_in_history_after_kill_9_and_a_restart() {
    needs_root!();
    let faults = ["several", "tap-queue-full"].map(|name| Fault::named(name).unwrap());
    let mut lab = Lab::set_up(&faults).unwrap();
    let state = tempfile::tempdir().unwrap();
    let plain = agent_command(state.path(), &lab.namespaces().map(|it| it.1).collect::<Vec<_>>());
    let unit = include_str!("../../../../packaging/dropsleuth.service");
    let allowed =
        unit.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
    let allowed = format!("-all {allowed}").replace(" CAP_", ",+").to_lowercase();
    let mut confined = Command::new("setpriv");
    confined.args(["--no-new-privs", "--bounding-set", &allowed, BINARY]).args(plain.get_args());

    let agent = Agent::start(confined.env_remove("DROPSLEUTH_TOKEN"));
    lab.provoke().unwrap();
    agent.catch_up();
    let counted = agent.metric("lost_packets_total") as u64;
    assert_eq!(agent.metric("unread_sources"), 0.0);
    drop(agent);
    let agent = Agent::start(&mut confined);
    agent.catch_up();

    let saved = state.path().join("saved").display().to_string();
    let reports = [
        history(state.path(), &["--json"]),
        dropsleuth(["history", "--agent", &agent.url, "--json", "--save", &saved]),
        dropsleuth(["analyze", "--json", &saved]),
    ];
    let truths = lab.truth().unwrap();
    for outcome in reports {
        let report = outcome.expect_status(1).report();
        assert_eq!(compare(&truths, &report, true).mistakes().collect::<Vec<_>>(), [""; 0]);
        assert_eq!(report.losses().flat_map(|finding| finding.packets).sum::<u64>(), counted);
    }
}

#[test]
fn a_full_disk_stops_neither_the_watching_nor_the_answers() {
    needs_root!();
    let (scene, disk) = (Scene::new("eth0"), SmallDisk::new());
    let (state, filler) = (disk.path(), disk.path().join("filler"));
    disk.fill(0);

    let agent = Agent::watching(state, &[&scene.server]);
    let truth = scene.burst();
    agent.catch_up();
    assert_eq!(agent.metric("recorder_writable"), 0.0);
    assert!(agent.log.lock().unwrap().contains("No space left"));
    let report = serde_json::from_str(&agent.get("/api/v1/report")).unwrap();
    assert_eq!(lost(&report, Cause::UDP_RCVBUF_OVERFLOW), truth);

    fs::remove_file(filler).unwrap();
    wait_until("it writes again", || Ok(agent.metric("recorder_writable") == 1.0)).unwrap();
    drop(agent);
    assert_eq!(lost(&history(state, &["--json"]).report(), Cause::UDP_RCVBUF_OVERFLOW), truth);
}

#[test]
fn storms_on_devices_and_namespaces_that_come_and_go_are_exact_and_leak_nothing() {
    needs_root!();
    const ROUNDS: u64 = 12;
    let (hub, state) = (Netns::new("hub").unwrap(), tempfile::tempdir().unwrap());
    let mut doomed: Vec<_> = (0..ROUNDS / 2).map(|_| Netns::new("doomed").unwrap()).collect();
    hub.nft("table ip t { chain c { type filter hook input priority 0; udp dport 7 drop; }; }")
        .unwrap();
    let agent = Agent::watching(state.path(), &doomed.iter().chain([&hub]).collect::<Vec<_>>());
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", agent.child.id())).unwrap().count();
    agent.catch_up();
    let at_start = descriptors();

    let mut seed = 7u64;
    let mut storm = |from: &Netns, to| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let packets = 200 + (seed >> 53);
        traffic::send_udp(from, to, packets, 64).unwrap();
        packets
    };
    let (mut filtered, mut unheard) = (0, 0);
    for round in 0..ROUNDS {
        let peer =
            doomed.pop_if(|_| round % 2 == 0).unwrap_or_else(|| Netns::new("brief").unwrap());
        let device = format!("v{round}");
        let link = Link::ipv4(round as u8 + 1, (&peer, "eth0"), (&hub, &device)).unwrap();
        filtered += storm(&peer, link.far.at(7));
        unheard += storm(&peer, link.far.at(9));
        if round % 2 == 0 {
            unheard += storm(&hub, link.near.at(9));
        }
    }
    agent.catch_up();
    let report = history(state.path(), &["--json"]).report();
    for (cause, truth) in [(Cause::FIREWALL_DROP, filtered), (Cause::UDP_NO_LISTENER, unheard)] {
        assert_eq!(lost(&report, cause), truth, "{cause} in history");
        assert_eq!(agent.metric(&format!("lost_packets_total{{cause=\"{cause}\"")), truth as f64);
    }
    wait_until("no more descriptors are open than at first", || Ok(descriptors() <= at_start))
        .unwrap();
}

#[test]
fn a_stopped_agent_keeps_its_last_moment_and_a_folder_has_one_agent() {
    needs_root!();
    let scene = Scene::new("eth0");
    fs::write(
        scene.state.path().join("agent.toml"),
        "state_dir = 'record'\ntrace = false\ninterval = 60",
    )
    .unwrap();
    let start = || {
        let mut agent = crate::support::command([
            "agent",
            "--listen",
            "127.0.0.1:0",
            "--netns",
            scene.server.name(),
        ]);
        agent.arg("--config").arg(scene.state.path().join("agent.toml"));
        agent
    };
    let mut agent = Agent::start(&mut start());
    crate::support::Outcome::of(&mut start()).expect_refusal("another agent");
    let truth = scene.burst();
    let pid = rustix::process::Pid::from_child(&agent.child);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    assert!(agent.child.wait().unwrap().success());
    let report = history(&scene.state.path().join("record"), &["--json"]).expect_status(1).report();
    assert_eq!(only_finding(&report, Cause::UDP_RCVBUF_OVERFLOW).packets, Some(truth));
}

#[test]
fn a_time_that_is_not_on_record_is_no_all_clear() {
    needs_root!();
    let scene = Scene::new("eth0");
    let agent = Agent::start(&mut scene.command());
    agent.catch_up();
    let past = ["--since", "2h", "--until", "1h"];
    let asked = dropsleuth(["history", "--agent", &agent.url].iter().chain(&past));
    let texts = [asked, history(scene.state.path(), &past)].map(|it| it.expect_status(2).stdout);
    let served =
        ["/", "/api/v1/report"].map(|path| agent.get(&format!("{path}?since=2h&until=1h")));
    for text in texts.iter().chain(&served) {
        assert!(text.contains("Nothing was checked") && !text.contains("No loss"), "{text}");
    }
    history(scene.state.path(), &[]).expect_status(0);
}

#[test]
fn bad_arguments_are_named() {
    let empty = tempfile::tempdir().unwrap();
    history(empty.path(), &[]).expect_refusal("no flight record");
    history(&empty.path().join("absent"), &[]).expect_refusal("`dropsleuth agent` makes one");
    history(&empty.path().join("gone"), &[]).expect_refusal("gone");
    history(empty.path(), &["--since", "lately"]).expect_refusal("lately");
    history(empty.path(), &["--since", "1h", "--until", "2h"]).expect_refusal("empty");
    dropsleuth(["agent", "--interval", "0"]).expect_refusal("50ms");
    let config = empty.path().join("agent.toml");
    fs::write(&config, "trace = true\n\n[recorder]\nmax_sice = '1GB'\n").unwrap();
    dropsleuth(["agent", "--config", config.to_str().unwrap()])
        .expect_refusal("line 4, `max_sice`");
}
