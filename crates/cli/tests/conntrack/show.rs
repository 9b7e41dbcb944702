//! Saved and live tables.

use dropsleuth_core::report::{Cause, Severity};
use dropsleuth_lab::{Link, Netns, needs_root, traffic};
use serde_json::json;

use crate::support::{dropsleuth, only_finding};
use crate::{conntrack, conntrack_on};

/// Four clients with 250 closed connections each, 50 of them from each of the last 20 seconds.
fn listing(line: impl Fn(u32, u32, u32) -> String) -> String {
    (0..1000).map(|at| line(1 + at % 4, 40_000 + at / 4, 119 - at / 50) + "\n").collect()
}

#[test]
fn a_saved_table_is_counted_and_its_arithmetic_spelt_out() {
    let linux = listing(|client, port, left| {
        format!(
            "tcp      6 {left} TIME_WAIT src=10.0.0.{client} dst=10.0.1.1 sport={port} dport=80 \
             src=10.0.1.1 dst=10.0.0.{client} sport=80 dport={port} [ASSURED] mark=0 zone=5 use=1"
        )
    });
    let ovs = listing(|client, port, left| {
        format!(
            "tcp,orig=(src=10.0.0.{client},dst=10.0.1.1,sport={port},dport=80),reply=(src=10.0.1.1,\
             dst=10.0.0.{client},sport=80,dport={port}),zone=5,timeout={left},protoinfo=(state=TIME_WAIT)"
        )
    });
    let mailed = format!("\u{feff}$ conntrack -L\n{linux}").replace('\n', "\r\n> ");
    for text in [&linux, &ovs, &mailed] {
        let outcome = conntrack_on(text, "show FILE --json --table-size 1200").expect_status(0);
        let table = &outcome.json()["tables"][0];
        assert_eq!(table["zones"], json!([{"name": "5", "entries": 1000, "closed": 1000}]));
        assert_eq!([&table["new_per_s"], &table["seconds_until_full"]], [50.0, 4.0]);
        let report = outcome.report();
        let risk = only_finding(&report, Cause::CONNTRACK_TABLE_FULL);
        assert_eq!(risk.severity, Severity::Risk);
        let sum = "4 clients x 250 ports = 1,000 of 1,200 entries";
        assert!(risk.evidence.iter().any(|evidence| evidence.text.starts_with(sum)), "{risk:?}");
    }
    assert!(
        conntrack_on(&linux, "show FILE --json --table-size 2000").report().findings.is_empty()
    );
    assert!(conntrack_on(&linux, "show FILE").stdout.contains("--table-size"));
    conntrack_on(linux.replacen("10.0.0.3", "10.0.3", 1), "show FILE").expect_refusal("line 3");
    conntrack_on("hello", "show FILE").expect_refusal("no entry");
}

#[test]
fn nat_ports_are_warned_about_before_they_run_out() -> anyhow::Result<()> {
    needs_root!(Ok(()));
    let (client, server) = (Netns::new("client")?, Netns::new("server")?);
    let link = Link::ipv4(1, (&client, "eth0"), (&server, "eth0"))?;
    client.nft(&format!(
        "table ip nat {{ chain out {{ type nat hook postrouting priority srcnat
         udp dport 9000 snat to {}:2000-2099; }}; }}",
        link.near.address
    ))?;
    client.sysctl("net.netfilter.nf_conntrack_udp_timeout", 3600)?;
    let receiver = traffic::listen_udp(&server, link.far.at(9000))?;
    let show_after = |ports: std::ops::Range<u16>| {
        traffic::burst(&client, ports.len() as u64, |index| {
            let socket = std::net::UdpSocket::bind(link.near.at(ports.start + index as u16))?;
            Ok(socket.send_to(b"x", link.far.at(9000)).map(drop)?)
        })?;
        anyhow::Ok(conntrack(&format!("show --json --netns {}", client.name())).expect_status(0))
    };
    assert!(show_after(30_000..30_030)?.report().findings.is_empty());
    let crowded = show_after(30_030..30_090)?;
    assert_eq!(traffic::drain(&receiver)?, 90);
    assert_eq!(crowded.json()["tables"][0]["nat"][0]["ports"], 90);
    assert_eq!(
        only_finding(&crowded.report(), Cause::NAT_PORT_EXHAUSTION).severity,
        Severity::Risk
    );
    Ok(())
}

#[test]
fn diagnose_names_the_closed_entries_that_fill_a_table() {
    needs_root!();
    let run = dropsleuth(["lab", "run", "conntrack-table-full-closed", "--check", "--json"]);
    let report = run.expect_status(0).report();
    let finding = only_finding(&report, Cause::CONNTRACK_TABLE_FULL);
    assert!(finding.summary.contains("Closed connections hold"), "{finding:?}");
    assert!(
        finding.evidence.iter().any(|evidence| evidence.text.contains("clients x")),
        "{finding:?}"
    );
}
