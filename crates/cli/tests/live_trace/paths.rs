//! `--path`.

use std::net::SocketAddr;

use dropsleuth_lab::{Family, needs_root, traffic, wait_until};

use super::*;

fn tracepoints(path: &Value) -> Vec<&str> {
    items(&path["steps"]).iter().flat_map(|step| step["tracepoint"].as_str()).collect()
}

#[test]
fn a_packet_is_followed_through_a_qdisc_and_nat_to_its_drop() {
    needs_root!();
    let (client, server, link) = pair();
    client.run("tc qdisc add dev eth0 root tbf rate 80kbit burst 1600 limit 100000").unwrap();
    let nat = "type nat hook prerouting priority -100; udp dport 7 redirect to :9";
    server.nft(&format!("table ip t {{ chain c {{ {nat}; }}; }}")).unwrap();
    let last = traffic::listen_udp(&server, link.far.at(8)).unwrap();
    // Only the client is named: a packet that matched is followed wherever it goes.
    let tracing = Tracing::start([&client], "--json --path --port 7");
    traffic::send_udp(&client, link.far.at(7), 4, 1000).unwrap();
    traffic::send_udp(&client, link.far.at(8), 1, 1000).unwrap();
    wait_until("the qdisc is empty", || Ok(traffic::drain(&last)? == 1)).unwrap();
    let report = tracing.finish().json();

    let paths = events(&report, "path");
    assert_eq!((paths.len(), &report["paths"]["ends"][0]["packets"]), (4, &4.into()), "{report}");
    for path in &paths {
        let way = [
            "net:net_dev_queue",
            "qdisc:qdisc_enqueue",
            "qdisc:qdisc_dequeue",
            "net:net_dev_start_xmit",
            "net:netif_rx",
            "net:netif_receive_skb",
            "skb:kfree_skb",
        ];
        assert_eq!(tracepoints(path), way);
        assert_eq!(
            [&path["fate"], &path["reason"], &path["netns"]],
            ["dropped", "NO_SOCKET", server.name()]
        );
        assert_eq!(path["steps"][6]["packet"]["destination_port"], 9);
    }
    // At 10,000 bytes a second, the four cannot all have passed at once.
    let waits = paths.iter().flat_map(|path| path["steps"][2]["after_ns"].as_u64());
    assert!(waits.max() > Some(1_000_000), "{paths:?}");
}

#[test]
fn alike_packets_that_reuse_a_buffer_each_have_their_own_path() {
    needs_root!();
    let (client, server) = (Netns::new("client").unwrap(), Netns::new("server").unwrap());
    // IPv6 has no packet ids.
    let link = Link::new(Family::V6, 1, (&client, "eth0"), (&server, "eth0")).unwrap();
    let at: SocketAddr = link.far.at(7);
    let receiver = traffic::listen_udp(&server, at).unwrap();
    let sender = traffic::udp_sender(&client, at).unwrap();
    let [whole, sampled] = ["--json --path --port 7", "--json --path --port 7 --rate 1"]
        .map(|arguments| Tracing::start([&client, &server], arguments));
    traffic::burst(&client, 300, |_| {
        sender.send_to(b"same", at)?;
        Ok(receiver.recv(&mut [0; 8]).map(drop)?)
    })
    .unwrap();

    let report = whole.finish().expect_status(0).json();
    let paths = events(&report, "path");
    assert_eq!(paths.len(), 300);
    for path in paths {
        let sendings = tracepoints(path).into_iter().filter(|it| *it == "net:net_dev_queue");
        assert_eq!(sendings.count(), 1, "{path}");
        assert!(
            ["delivered", "read", "consumed"].contains(&path["fate"].as_str().unwrap()),
            "{path}"
        );
    }
    let counts = &sampled.finish().json()["paths"];
    let [followed, left_out] = ["followed", "left_out"].map(|key| counts[key].as_u64().unwrap());
    assert!(followed + left_out == 300 && left_out > 0, "{counts}");
}
