//! What the lab's verdict does not cover: the ring that was read, the machine, and containers.

mod support;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use dropsleuth_core::format;
use dropsleuth_core::report::Cause;
use dropsleuth_lab::{Link, Netns, needs_root, traffic};
use dropsleuth_linux::watch::{Watch, WatchOptions};
use support::{Outcome, command, dropsleuth, only_finding};

#[test]
fn the_full_one_of_several_rings_is_read_however_the_tracer_attaches() {
    needs_root!();
    for fault in ["tap-queue-full-multiqueue", "tap-queue-full-macvtap-multiqueue"] {
        for switch in ["", "DROPSLEUTH_RAW_TP", "DROPSLEUTH_WITHHOLD_REASONS"] {
            let mut run = command(["lab", "run", fault, "--check", "--json"]);
            run.envs((!switch.is_empty()).then_some((switch, "1")));
            let report = Outcome::of(&mut run).expect_status(0).report();
            let seen = &only_finding(&report, Cause::TAP_QUEUE_FULL).evidence;
            let is_full = |text: &str| text.contains("(of 7) held 100 of 100 packets");
            assert!(seen.iter().any(|seen| is_full(&seen.text)), "{fault} {switch}: {seen:#?}");
        }
    }
}

#[test]
fn a_recording_holds_the_cpus_queues_and_the_readers_threads() {
    needs_root!();
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    let run = ["lab", "run", "tap-queue-full", "--no-trace", "--json", "--save", path];
    let report = dropsleuth(run).expect_status(0).report();
    let recording = format::read(std::fs::File::open(path).unwrap()).unwrap();
    let machine = dropsleuth_core::view::View::new(&recording).machine().unwrap();

    assert_eq!(Some(machine.cpus.len() as u32), recording.host.cpus);
    assert!(machine.cpus.iter().all(|cpu| cpu.busy_us.is_some() && cpu.siblings.is_some()));
    let tap = machine.nics.iter().find(|nic| nic.name == "tap1").unwrap();
    assert_eq!(tap.rx_queues.len(), 1);
    let reader = machine.tasks.iter().find(|task| task.holds_tap).unwrap();
    assert_eq!(Some(reader.process.pid), report.findings[0].place.pid);
    assert!(reader.threads[0].affinity.is_some() && reader.threads[0].cpu_us.is_some());
}

#[test]
fn findings_in_a_container_and_on_its_veth_name_it() {
    needs_root!();
    let (node, inside) = (Netns::new("node").unwrap(), Netns::new("pod").unwrap());
    let link = Link::ipv4(1, (&node, "veth0"), (&inside, "eth0")).unwrap();
    let script =
        "import socket, sys; socket.sethostname('cart-7f9'); print(flush=True); sys.stdin.read()";
    let mut start = Command::new("unshare");
    start.args(["--uts", "python3", "-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut container = inside.enter(|| Ok(start.spawn()?)).unwrap();
    BufReader::new(container.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();

    let netns = vec![node.name().to_owned(), inside.name().to_owned()];
    let watch = Watch::start(&WatchOptions { netns, ..WatchOptions::default() }).unwrap();
    traffic::send_udp(&node, link.far.at(9), 20, 64).unwrap();
    node.run("tc qdisc add dev veth0 root pfifo limit 0").unwrap();
    traffic::send_udp(&node, link.far.at(9), 30, 64).unwrap();
    traffic::send_udp(&node, "127.0.0.1:9".parse().unwrap(), 10, 64).unwrap();
    let report = dropsleuth_core::diagnose(&watch.finish());
    container.wait().unwrap();

    let mut found: Vec<_> =
        report.losses().map(|loss| (loss.packets, loss.place.container.as_deref())).collect();
    found.sort();
    let name = Some("cart-7f9");
    assert_eq!(found[0].1, None, "{found:?}");
    assert_eq!(found[1..], [(Some(20), name), (Some(30), name)]);
}
