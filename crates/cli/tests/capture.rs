//! `capture` on real paths of three namespaces. The truth is what the two ends counted.

mod support;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::Result;
use dropsleuth_core::report::Cause;
use dropsleuth_lab::{Family, Fault, Lab, Netns, Overlay, Port, needs_root, traffic};
use serde_json::Value;
use support::{Outcome, command, dropsleuth, only_finding};
use tempfile::TempDir;

const VXLAN: &str = "vxlan id 7 dstport 4789 udpcsum";

/// Captures at these ports while `traffic` runs.
fn capture(
    at: &[&Port],
    flags: &[&str],
    traffic: impl FnOnce() -> Result<()>,
) -> Result<(Outcome, TempDir)> {
    let out = TempDir::new()?;
    let mut command = command(["capture", "--json", "--out"]);
    command.arg(out.path()).args(flags);
    for port in at {
        command.args(["--at", &format!("{}:{}", port.netns.name(), port.device)]);
    }
    // The command says when capturing has begun, and ends with its standard input.
    command.args(["--", "sh", "-c", "echo ready; cat"]);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut line = String::new();
    BufReader::new(child.stderr.as_mut().expect("it is piped")).read_line(&mut line)?;
    assert_eq!(line, "ready\n");
    let sent = traffic();
    let outcome = child.wait_with_output()?.into();
    sent.map(|()| (outcome, out))
}

fn underlay(path: &Overlay) -> [&Port; 3] {
    [&path.entry.near, &path.entry.far, &path.exit.far]
}

fn files(out: &TempDir) -> Result<Vec<PathBuf>> {
    let mut files =
        std::fs::read_dir(out)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

fn per_hop(json: &Value, key: &str) -> Vec<u64> {
    json["hops"].as_array().into_iter().flatten().filter_map(|hop| hop[key].as_u64()).collect()
}

/// TCP segments that `from` sent and `to` never received.
fn missing_segments(from: &Netns, to: &Netns) -> Result<u64> {
    let counter = |netns: &Netns, name: &str| -> Result<u64> {
        let snmp = netns.read("/proc/thread-self/net/snmp")?;
        let rows: Vec<_> = snmp.lines().filter(|line| line.starts_with("Tcp:")).collect();
        let mut pairs = rows[0].split(' ').zip(rows[1].split(' '));
        Ok(pairs.find(|(key, _)| *key == name).expect("the kernel counts it").1.parse()?)
    };
    Ok(counter(from, "OutSegs")? + counter(from, "RetransSegs")? - counter(to, "InSegs")?)
}

#[test]
fn places_plain_loss_inside_a_tunnel_and_again_from_the_files() -> Result<()> {
    needs_root!(Ok(()));
    let path = Overlay::new(VXLAN)?;
    path.drop_at_node("meta length > 1000 numgen inc mod 20 == 7")?;
    let at = [&path.client, &path.entry.far, &path.exit.near, &path.server];
    let (outcome, out) = capture(&at, &[], || path.transfer(path.server.address, 400_000))?;
    let lost = missing_segments(&path.client.netns, &path.server.netns)?;
    assert!(lost > 10);
    let again = Outcome::of(command(["pcap", "--json"]).args(files(&out)?));
    for outcome in [outcome.expect_status(1), again.expect_status(1)] {
        assert_eq!(per_hop(&outcome.json(), "lost_segments"), [0, lost, 0]);
        assert_eq!(only_finding(&outcome.report(), Cause::PATH_LOSS).packets, Some(lost));
    }
    let payload = |file: &PathBuf| {
        std::fs::read(file).is_ok_and(|it| it.windows(8).any(|it| it == b"xxxxxxxx"))
    };
    assert!(!files(&out)?.iter().any(payload), "only headers are kept");
    Ok(())
}

#[test]
fn names_the_point_that_merged_and_is_calm_when_merging_is_harmless() -> Result<()> {
    needs_root!(Ok(()));
    let path = Overlay::new(VXLAN)?;
    path.merge_at_node()?;
    let (outcome, _) =
        capture(&underlay(&path), &["--payload"], || path.transfer(path.server.address, 200_000))?;
    assert!(per_hop(&outcome.expect_status(0).json(), "merged_frames")[0] > 0);

    path.drop_at_node("meta length > 1500")?;
    let (outcome, _) =
        capture(&underlay(&path), &[], || path.transfer(path.server.address, 14_000))?;
    let report = outcome.report();
    let finding = only_finding(&report, Cause::TUNNEL_GRO_MERGE);
    assert_eq!(finding.place.device.as_deref(), Some("in0"));
    assert!(
        finding.remedies[0]
            .command
            .as_ref()
            .is_some_and(|it| it.ends_with("ethtool -K in0 gro off"))
    );
    assert_eq!(per_hop(&outcome.json(), "lost_segments"), [0, finding.packets.unwrap_or(0)]);

    let desk = TempDir::new()?;
    std::fs::write(desk.path().join("report"), &outcome.stdout)?;
    let gro_after = |line: &str| -> Result<bool> {
        let mut tune = command(["tune", "--state-dir", "state"]);
        Outcome::of(tune.args(line.split(' ')).current_dir(desk.path())).expect_status(0);
        Ok(path.node().run("ethtool -k in0")?.contains("generic-receive-offload: on"))
    };
    assert!(gro_after("plan --from report --out plan")?);
    assert!(!gro_after("apply plan --yes")?);
    assert!(gro_after("undo --yes")?);
    Ok(())
}

#[test]
fn counts_segments_of_super_frames_through_nat() -> Result<()> {
    needs_root!(Ok(()));
    let path = Overlay::new(VXLAN)?;
    let (near, far) = (&path.entry.near, &path.exit.far);
    near.netns.run("ethtool -K eth0 tx on tso on gso on")?;
    path.node().nft("table ip nat { chain out { type nat hook postrouting priority 100; masquerade random; }; }")?;
    // A qdisc cuts the frames up before it drops, so some of one frame's segments get through.
    path.node().run("tc qdisc add dev out0 root tbf rate 50mbit burst 4000 limit 20000")?;
    let (outcome, _) = capture(&underlay(&path), &[], || path.transfer(far.address, 500_000))?;
    let lost = missing_segments(&near.netns, &far.netns)?;
    assert!(lost > 0);
    assert_eq!(only_finding(&outcome.report(), Cause::PATH_LOSS).packets, Some(lost));
    assert!(outcome.json()["hops"][1]["forward"]["split"].as_u64() > Some(0));
    Ok(())
}

#[test]
fn finds_an_mtu_black_hole_for_udp_and_obeys_the_filter() -> Result<()> {
    needs_root!(Ok(()));
    let path = Overlay::new(VXLAN)?;
    path.exit.far.netns.ip("link set dev eth0 mtu 1200")?;
    let (to, ignored) = (path.server.at(9000), path.server.at(9001));
    let receiver = traffic::listen_udp(&path.server.netns, to)?;
    let (outcome, _) = capture(&underlay(&path), &["--filter", "udp port 9000"], || {
        traffic::send_udp(&path.client.netns, ignored, 9, 1300)?;
        [1300, 100, 1000, 1350]
            .iter()
            .try_for_each(|&size| traffic::send_udp(&path.client.netns, to, 30, size))
    })?;
    assert_eq!(
        only_finding(&outcome.report(), Cause::MTU_EXCEEDED).packets,
        Some(120 - traffic::drain(&receiver)?)
    );
    assert_eq!(outcome.json()["captures"][0]["packets"], 120);
    Ok(())
}

#[test]
fn a_link_that_dies_before_larger_packets_is_no_mtu_fault() -> Result<()> {
    needs_root!(Ok(()));
    let path = Overlay::new(VXLAN)?;
    let to = path.server.at(9000);
    let receiver = traffic::listen_udp(&path.server.netns, to)?;
    let (outcome, _) = capture(&underlay(&path), &["--filter", "udp port 9000"], || {
        traffic::send_udp(&path.client.netns, to, 30, 100)?;
        assert_eq!(traffic::drain(&receiver)?, 30);
        path.drop_at_node("")?;
        traffic::send_udp(&path.client.netns, to, 30, 1300)
    })?;
    let report = outcome.report();
    assert_eq!(
        report.losses().map(|it| (it.cause, it.packets)).collect::<Vec<_>>(),
        [(Cause::PATH_LOSS, Some(30))]
    );
    Ok(())
}

#[test]
fn sees_syn_acks_die_on_their_way_back() -> Result<()> {
    needs_root!(Ok(()));
    let path = Overlay::new(VXLAN)?;
    let far = &path.exit.far;
    path.drop_at_node("tcp flags == syn | ack numgen inc mod 1000 < 3")?;
    let (outcome, out) = capture(&underlay(&path), &[], || path.transfer(far.address, 100))?;
    assert_eq!(outcome.json()["hops"][1]["reverse"]["lost"], 3);
    let at_the_server = Outcome::of(command(["pcap", "--json"]).arg(&files(&out)?[2])).report();
    let finding = only_finding(&at_the_server, Cause::PATH_LOSS);
    assert!(finding.summary.contains("SYN-ACK dies on its way back"), "{}", finding.summary);
    Ok(())
}

#[test]
fn a_full_file_ends_the_recording_and_is_no_loss() -> Result<()> {
    needs_root!(Ok(()));
    let path = Overlay::new(VXLAN)?;
    let at = [&path.client, &path.entry.far, &path.server];
    let (outcome, out) =
        capture(&at, &["--max-size", "20K"], || path.transfer(path.server.address, 600_000))?;
    let unchecked = outcome.expect_status(0).report().unchecked;
    assert!(
        unchecked[0].what.contains("stopped early") && unchecked[0].needs.contains("--max-size")
    );
    assert!(files(&out)?.iter().all(|file| file.metadata().is_ok_and(|it| it.len() <= 20 << 10)));
    Ok(())
}

#[test]
fn refuses_what_it_cannot_record() -> Result<()> {
    let out = TempDir::new()?;
    let out = out.path().to_str().expect("the path is text");
    dropsleuth(["capture", "--at", "ns:", "--out", out]).expect_refusal("NETNS:DEVICE");
    dropsleuth(["capture", "--at", "no-such-ns:lo", "--out", out]).expect_refusal("no-such-ns");
    dropsleuth(["capture", "--at", "no-such-ns:lo", "--out", out, "--filter", "port x"])
        .expect_refusal("not a port");
    needs_root!(Ok(()));
    let netns = Netns::new("empty")?;
    dropsleuth(["capture", "--at", &format!("{}:eth9", netns.name()), "--out", out])
        .expect_refusal("no device eth9");
    Ok(())
}

/// Linux 6.1 damages what it merges, and 6.12 merges without harm.
#[test]
#[ignore = "needs a guest"]
fn geneve_packets_that_a_stock_kernel_merges() -> Result<()> {
    let mut lab = Lab::set_up(&[Fault::named("tunnel-gro-merge")?])?;
    let port = |role, device| {
        let (_, netns) = lab.namespaces().find(|(name, _)| *name == role).expect("the lab has it");
        Port::new(netns, device, Family::V4, 0, 0)
    };
    let path = [port("client", "out1"), port("router", "in1"), port("server", "in2")];
    let (outcome, _out) = capture(&path.each_ref(), &[], || lab.provoke())?;
    let lost = lab.truth()?[0].lost;
    let report = outcome.report();
    let found: Vec<_> = report.losses().map(|loss| (loss.cause, loss.packets)).collect();
    let expected = (lost > 0).then_some((Cause::TUNNEL_GRO_MERGE, Some(lost)));
    assert_eq!(found, Vec::from_iter(expected), "{}", outcome.stdout);
    assert!(per_hop(&outcome.json(), "merged_frames")[0] > 0);
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    assert_eq!(lost > 0, release.starts_with("6.1."), "{release} lost {lost}");
    Ok(())
}
