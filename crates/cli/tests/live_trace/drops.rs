//! The stream of drops: filters, sampling, owners and saved packets.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Command;

use dropsleuth_core::model::Example;
use dropsleuth_core::report::Cause;
use dropsleuth_lab::{Family, Owner, needs_root, traffic, wait_until};
use dropsleuth_linux::trace::{TraceOptions, Tracer};
use dropsleuth_packets::file::Reader;

use super::support::{dropsleuth, only_finding};
use super::*;

#[test]
fn a_burst_is_written_whole_with_its_reasons() {
    needs_root!();
    let (client, server, link) = pair();
    server
        .nft("table ip t { chain c { type filter hook input priority 0; udp dport 7 drop; }; }")
        .unwrap();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("drops.pcapng");
    let tracing = Tracing::start([&server], &format!("--json --port 7,9 -w {}", file.display()));
    traffic::send_udp(&client, link.far.at(7), 3000, 1200).unwrap();
    traffic::send_udp(&client, link.far.at(9), 40, 10).unwrap();
    traffic::send_udp(&client, link.far.at(11), 5, 10).unwrap();
    let outcome = tracing.finish().expect_status(1);
    assert_eq!(only_finding(&outcome.report(), Cause::FIREWALL_DROP).packets, Some(3000));
    let trace = &outcome.json()["trace"];
    assert_eq!([&trace["drops"], &trace["written"], &trace["left_out"]], [3040, 3040, 0]);

    let fields = ["udp.dstport", "frame.len", "frame.cap_len", "frame.comment"];
    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-T", "fields", "-r"]).arg(&file).args(fields.map(|it| format!("-e{it}")));
    let rows = Outcome::of(&mut tshark).expect_status(0).stdout;
    let rows_with = |start: &str| rows.lines().filter(|row| row.starts_with(start)).count();
    assert_eq!(rows_with("7\t1242\t42\tNETFILTER_DROP in "), 3000, "{rows:.500}");
    assert_eq!((rows_with("9\t52\t42\tNO_SOCKET in "), rows.lines().count()), (40, 3040));
}

#[test]
fn totals_stay_exact_under_sampling_and_a_flood_hides_no_rare_drop() {
    needs_root!();
    let (client, server, link) = pair();
    server
        .nft("table ip t { chain c { type filter hook input priority 0; udp dport 7 drop; }; }")
        .unwrap();
    let tracing = Tracing::start([&server], "--json --rate 1 --stack");
    traffic::send_udp(&client, link.far.at(7), 5000, 10).unwrap();
    traffic::send_udp(&client, link.far.at(9), 2, 10).unwrap();
    let report = tracing.finish().json();
    let shown = events(&report, "drop");
    assert_eq!(total(&report, "drops"), 5002);
    assert_eq!(total(&report, "left_out"), 5002 - shown.len() as u64);
    assert!((12..1000).contains(&shown.len()), "{} were shown", shown.len());
    let rare: Vec<_> = shown.iter().filter(|drop| drop["reason"] == "NO_SOCKET").collect();
    assert_eq!(rare.len(), 2);
    assert!(items(&rare[0]["stack"]).contains(&rare[0]["function"]), "{}", rare[0]);
}

#[test]
fn filters_match_outer_and_inner_packets() {
    needs_root!();
    let (client, server, link) = pair();
    let inside = |host| Family::V6.address(2, host);
    for (netns, peer, host) in [(&client, &link.far, 1), (&server, &link.near, 2)] {
        let other = 3 - host;
        let make = format!("link add vx address 2:0:0:0:0:{host} type vxlan id 5 dstport 5555");
        netns.ip(&format!("{make} remote {}", peer.address)).unwrap();
        netns.sysctl("net.ipv6.conf.vx.disable_ipv6", 0).unwrap();
        let neighbour = format!("neigh add {} lladdr 2:0:0:0:0:{other} dev vx", inside(other));
        let address = format!("addr add {}/64 dev vx nodad", inside(host));
        netns.ip(&format!("link set vx up\n{address}\n{neighbour}")).unwrap();
    }
    let rule = "udp dport 5555 udp length > 500 drop";
    server
        .nft(&format!("table ip t {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}"))
        .unwrap();
    // Each stream has its own power of two, so a total tells which of them matched.
    let cases = [
        ("--port 53".to_owned(), 1 + 4),
        ("--port 5555".to_owned(), 1 + 2),
        (format!("--host {}", inside(2)), 1 + 2 + 4),
        (format!("--host {}/24 --port 54,9", link.far.address), 2 + 8),
        ("--device vx".to_owned(), 4),
        ("--reason no-socket --device eth0".to_owned(), 8),
        ("--protocol tcp".to_owned(), 0),
    ];
    let traces = cases.each_ref().map(|(it, _)| Tracing::start([&server], &format!("--json {it}")));
    for (port, count, size) in [(53, 1, 600), (54, 2, 600), (53, 4, 10)] {
        traffic::send_udp(&client, (inside(2), port).into(), count, size).unwrap();
    }
    traffic::send_udp(&client, link.far.at(9), 8, 10).unwrap();
    let reports = traces.map(|tracing| tracing.finish().json());
    for ((filter, expected), report) in cases.iter().zip(&reports) {
        assert_eq!(total(report, "drops"), *expected, "{filter}: {}", report["trace"]);
    }
    let packet = &events(&reports[0], "drop")[0]["packet"];
    assert_eq!(packet["destination"], inside(2).to_string());
    assert_eq!(packet["destination_port"], 53);
    assert_eq!(packet["tunnel"]["destination"], link.far.address.to_string());
}

#[test]
fn drops_name_the_owner_of_the_queue() {
    needs_root!();
    for fault in ["udp-rcvbuf-overflow", "tap-queue-full"] {
        let (report, lost) = trace_fault(fault, "--json");
        let drops = events(&report, "drop");
        assert_eq!((drops.len() as u64, total(&report, "packets")), (lost, lost));
        assert!(drops.iter().all(|drop| drop["process"] == "cat"), "{}", drops[0]);
    }
}

#[test]
fn healthy_drops_are_hidden_unless_all_are_wanted() {
    needs_root!();
    let (client, server, link) = pair();
    let traces =
        ["--json --port 7", "--json --port 7 --all"].map(|it| Tracing::start([&server], it));
    let unread = traffic::listen_udp(&server, link.far.at(7)).unwrap();
    traffic::send_udp(&client, link.far.at(7), 6, 10).unwrap();
    // The kernel empties a closed socket's queue only after an RCU grace period.
    let watched = TraceOptions { netns: Some(vec![server.id()]), ..TraceOptions::default() };
    let mut witness = Tracer::attach(&watched).unwrap();
    drop(unread);
    let mut freed = 0;
    wait_until("the queue to be emptied", || {
        let to_port_7 =
            |example: &Example| example.flow.and_then(|it| it.ports).is_some_and(|it| it.1 == 7);
        let ours = witness
            .read()
            .into_iter()
            .filter(|tally| freed > 0 || tally.examples.iter().any(to_port_7));
        freed += ours.map(|tally| tally.events).sum::<u64>();
        Ok(freed >= 6)
    })
    .unwrap();
    let [hidden, all] =
        traces.map(|tracing| tracing.finish().expect_status(0).json()["trace"].take());
    assert_eq!([&hidden["drops"], &hidden["healthy_hidden"], &all["drops"]], [0, 6, 6]);
    assert!(items(&all["events"]).iter().all(|drop| drop["healthy"].is_string()));
}

#[test]
fn a_queue_that_is_almost_full_shows_before_it_drops() {
    needs_root!();
    let (client, server, link) = pair();
    let tight = traffic::listen_udp_with_buffer(&server, link.far.at(7), 12_000).unwrap();
    let tight = Owner::of(&server, tight).unwrap();
    let _roomy = traffic::listen_udp(&server, link.far.at(8)).unwrap();
    let tracing = Tracing::start([&server], "--json --sockets");
    let queued = || {
        let sockets = server.run("ss -uamn sport = 7").unwrap();
        sockets.split_once("(r").unwrap().1.split(',').next().unwrap().parse::<u64>().unwrap()
    };
    let mut sent = 0;
    while queued() < 20_000 && sent < 100 {
        for port in [7, 8] {
            traffic::send_udp(&client, link.far.at(port), 1, 1000).unwrap();
        }
        sent += 1;
    }
    let report = tracing.finish().expect_status(0).json();
    let [socket] = items(&report["sockets"]) else { panic!("{report}") };
    assert_eq!([&socket["queued"], &socket["true_size"]], [queued(), queued() / sent]);
    assert_eq!([&socket["limit"], &socket["pid"]], [24_000, tight.pid()]);
    assert_eq!(traffic::drain(tight.borrow_file().unwrap()).unwrap(), sent);
}

#[test]
fn lines_come_at_once_and_kill_9_leaves_a_whole_file_and_nothing_attached() {
    needs_root!();
    let (client, server, link) = pair();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("drops.pcapng");
    let arguments = format!("--json-lines --path --sockets --port 9 -w {}", file.display());
    let Tracing(mut child) = Tracing::start([&server], &arguments);
    traffic::send_udp(&client, link.far.at(9), 3, 10).unwrap();
    let lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    let events = lines.map(|line| line.unwrap().parse::<Value>().unwrap());
    assert_eq!(events.filter(|event| event["type"] == "drop").take(3).count(), 3);

    let programs = attached_programs(child.id());
    assert!(programs.len() > 10, "{programs:?}");
    child.kill().unwrap();
    child.wait().unwrap();
    wait_until("the programs are gone", || Ok(!programs.iter().any(|&id| is_loaded(id)))).unwrap();
    let mut reader = Reader::new(fs::File::open(file).unwrap()).unwrap();
    assert_eq!(std::iter::from_fn(|| reader.next_frame().unwrap().map(drop)).count(), 3);
}

#[test]
fn a_mistyped_filter_is_refused_and_spares_the_old_file() {
    dropsleuth(["trace", "--host", "10.0.0.0/40"]).expect_refusal("from 0 to 32");
    dropsleuth(["trace", "--write", "/no/such/folder/a.pcapng"]).expect_refusal("no folder");
    needs_root!();
    let netns = Netns::new("empty").unwrap();
    let old = tempfile::NamedTempFile::new().unwrap();
    fs::write(&old, "\n\r\r\nold").unwrap();
    let start = ["trace", "-d", "1", "--netns", netns.name(), "-w", old.path().to_str().unwrap()];
    let with = |filter: [&str; 2]| dropsleuth(start.iter().chain(&filter));
    with(["--reason", "no_sockets"]).expect_refusal("closest are NO_SOCKET");
    with(["--device", "eth9"]).expect_refusal("no device \"eth9\"");
    with(["--", "/no/such/command"]).expect_refusal("cannot run");
    assert_eq!(fs::read(&old).unwrap(), b"\n\r\r\nold");
}
