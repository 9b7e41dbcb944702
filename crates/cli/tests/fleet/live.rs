//! Real faults, seen by real agents and a real node_exporter.

use std::process::Command;

use dropsleuth_core::report::Cause;
use dropsleuth_lab::{Link, Netns, needs_root, traffic, wait_until};

use crate::servers::{self, Server, fleet, host, timeline_total, unused_address};
use crate::shipped;
use crate::support::{command, only_finding};

fn agent(netns: &Netns) -> Server {
    Server::start("/metrics", |address, folder| {
        let mut agent = command(["agent", "--interval", "200ms", "--listen", address]);
        agent.args(["--netns", netns.name(), "--state-dir"]).arg(folder.join("state"));
        agent
    })
}

/// It listens here, and reads the counters of the namespace of `pid`.
fn node_exporter(pid: u32) -> Server {
    Server::start("/metrics", |address, _| {
        let mut exporter = Command::new("prometheus-node-exporter");
        exporter.args(["--collector.disable-defaults", "--collector.netstat", "--collector.uname"]);
        exporter.arg(format!("--path.procfs=/proc/{pid}"));
        exporter.arg(format!("--web.listen-address={address}"));
        exporter
    })
}

/// Overflows a socket, and gives what was sent and not received.
fn burst(link: &Link, count: u64) -> u64 {
    let to = link.far.at(9000);
    let socket = traffic::listen_udp_with_buffer(&link.far.netns, to, 16 << 10).unwrap();
    traffic::send_udp(&link.near.netns, to, count, 1000).unwrap();
    count - traffic::drain(&socket).unwrap()
}

#[test]
fn three_agents_lead_to_the_faulty_one() {
    needs_root!();
    let client = Netns::new("client").unwrap();
    let servers = ["one", "two", "three"].map(|role| Netns::new(role).unwrap());
    let link = Link::ipv4(1, (&client, "eth0"), (&servers[1], "eth0")).unwrap();
    let agents = servers.each_ref().map(agent);
    // It ends when the test closes its input.
    let mut cat = Command::new("cat");
    cat.stdin(std::process::Stdio::piped());
    let mut inside = servers[1].enter(|| Ok(cat.spawn()?)).unwrap();
    let exporter = node_exporter(inside.id());
    let ([one, faulty, three], dead) = (agents.each_ref().map(|it| &it.address), unused_address());
    let config = format!(
        "global: {{scrape_interval: 1s}}\nscrape_configs:\n\
         - {{job_name: agents, static_configs: [targets: ['{one}', '{faulty}', '{three}', '{dead}']]}}\n\
         - {{job_name: node, static_configs: [targets: ['{}']]}}\n",
        exporter.address
    );
    let prometheus = Server::prometheus(&config, None);
    let wait_for = |query: &str, value: u64| {
        wait_until(query, || Ok(prometheus.query(query) == Some(value as f64))).unwrap();
    };
    wait_for("count(up) + sum(up)", 9);
    let silent = prometheus.fleet(&[]).expect_status(2).stdout;
    assert!(silent.contains("No verdict: 1 of 4 hosts") && !silent.contains("No loss"), "{silent}");
    prometheus.fleet(&["--select", &format!("instance={one}")]).expect_status(0);
    let metrics = servers::client().get(&agents[0].url("/metrics"), &[]).unwrap();
    shipped::assert_served(&String::from_utf8(metrics).unwrap());

    let truth = burst(&link, 500);
    wait_for("sum(dropsleuth_place_lost_packets_total)", truth);
    wait_for("node_netstat_Udp_RcvbufErrors", truth);
    let folder = tempfile::tempdir().unwrap();
    let list = folder.path().join("agents");
    let lines =
        format!("# ours\r\nhttp://{one}/\r\n{faulty}\r\n\r\nweb {three}\r\n{dead} # gone\r\n");
    std::fs::write(&list, lines).unwrap();
    let direct = ["--agents", list.to_str().unwrap(), "--json"];
    for outcome in [prometheus.fleet(&["--since", "1h", "--json"]), fleet(&direct)] {
        let outcome = outcome.expect_status(1);
        let (json, report) = (outcome.json(), outcome.report());
        let finding = only_finding(&report, Cause::UDP_RCVBUF_OVERFLOW);
        assert_eq!((finding.packets, finding.place.host.as_ref()), (Some(truth), Some(faulty)));
        assert_eq!(finding.place.netns.as_deref(), Some(servers[1].name()));
        assert_eq!((report.losses().count(), json["hosts"].as_array().unwrap().len()), (1, 4));
        assert_eq!(json["hosts"][0]["host"], **faulty);
        assert_eq!(timeline_total(host(&json, faulty)), truth);
        assert_eq!(host(&json, one)["status"], "healthy");
        assert!(host(&json, one)["traits"]["kernel"][0].is_string());
        assert_eq!(host(&json, &dead)["status"], "missing");
        assert!(report.unchecked[0].what.contains(&dead));
    }

    // Without the agents, node_exporter's counters tell the same.
    let report = prometheus.fleet(&["--select", "job=node", "--json"]).expect_status(1).report();
    assert_eq!(only_finding(&report, Cause::UDP_RCVBUF_OVERFLOW).packets, Some(truth));
    assert_eq!(report.losses().count(), 1);
    let text =
        fleet(&[&direct[..2], &["--ignore", "udp-rcvbuf-overflow"]].concat()).expect_status(2);
    assert!(text.stdout.contains("0 losing packets, 1 missing, 3 healthy"), "{}", text.stdout);
    drop(inside.stdin.take());
    inside.wait().unwrap();
}

#[test]
fn what_cannot_be_done_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("agents");
    let with_list = |lines: &str| {
        std::fs::write(&path, lines).unwrap();
        fleet(&["--agents", path.to_str().unwrap()])
    };
    let dead = unused_address();
    let blind = with_list(&dead);
    assert!(!blind.stdout.contains("No loss"), "{}", blind.stdout);
    blind.expect_refusal("every host is missing");
    with_list(&format!("{dead}\n\n127.0.0.1:port")).expect_refusal("line 3");
    let refused = fleet(&["--prometheus", &format!("http://me:s3cret@{dead}")]);
    assert!(!refused.stderr.contains("s3cret"));
    refused.expect_refusal(&dead);
}
