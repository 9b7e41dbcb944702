use dropsleuth_linux::collect::Depth;

use crate::support::{Netns, eventually};

#[test]
fn links_and_qdiscs_agree_with_ip_and_tc() {
    let Some(netns) = Netns::new() else { return };
    netns.sh("ip link add a.1 mtu 1400 txqueuelen 77 type veth peer name b0
              ip addr add 10.9.0.1/24 dev a.1; ip link set a.1 up; ip link set b0 up
              ip neigh add 10.9.0.2 lladdr 02:00:00:00:00:02 dev a.1
              echo 2 > /proc/sys/net/ipv4/conf/a.1/rp_filter
              tc qdisc add dev a.1 root handle 1a: tbf rate 8bit burst 1600 limit 5000
              tc qdisc add dev b0 root handle 2: tbf rate 40gbit burst 1mb limit 5000
              tc qdisc add dev b0 parent 2:1 handle 3: pfifo limit 9");
    let mut collector = netns.collector();
    collector.snapshot(Depth::Full);
    netns.send("10.9.0.2:9", 50);
    let ip = &netns.json("ip -s -j link show a.1")[0];
    let tc = &netns.json("tc -s -j qdisc show dev a.1")[0];

    for depth in [Depth::Tick, Depth::Full] {
        let snapshot = collector.snapshot(depth);
        let (a, b) = (netns.device(&snapshot, "a.1"), netns.device(&snapshot, "b0"));
        assert_eq!((a.mtu, a.txqueuelen, a.up), (Some(1400), Some(77), Some(true)));
        assert_eq!((a.kind.as_deref(), a.driver.as_deref()), (Some("veth"), Some("veth")));
        assert_eq!((a.rx_queues, a.tx_queues), (Some(1), Some(1)));
        assert_eq!(a.mac.as_deref(), ip["address"].as_str());
        assert_eq!(a.stats.get("tx_bytes"), ip["stats64"]["tx"]["bytes"].as_u64());
        let peer = a.link.as_ref().unwrap();
        assert_eq!((peer.ifindex, peer.netns, peer.elsewhere), (b.ifindex, None, false));
        assert_eq!(netns.within(&snapshot).sysctls["net.ipv4.conf.a/1.rp_filter"], "2");

        let tbf = &a.qdiscs[0];
        assert_eq!((&*tbf.kind, &*tbf.handle, &tbf.parent), ("tbf", "1a:", &None));
        assert_eq!(tbf.stats.get("drops"), Some(45), "one was sent and four wait");
        assert_eq!(tbf.stats.get("packets"), tc["packets"].as_u64());
        assert_eq!(tbf.backlog_packets, tc["qlen"].as_u64());
        assert_eq!((tbf.options["rate"], tbf.options["limit_bytes"]), (1, 5000));
        assert_eq!(b.qdiscs[0].options["rate"], 5_000_000_000);
        assert_eq!((b.qdiscs[1].parent.as_deref(), b.qdiscs[1].options["limit"]), (Some("2:1"), 9));
        assert!(netns.device(&snapshot, "lo").qdiscs.is_empty());
    }
}

#[test]
fn topology_crosses_namespaces_even_those_not_watched() {
    let (Some(netns), Some(first), Some(second)) = (Netns::new(), Netns::new(), Netns::new())
    else {
        return;
    };
    netns.sh(&format!(
        "ip link add br0 type bridge; ip link add v0 type veth peer name far netns {}
         ip link set v0 master br0; ip link add vx0 type vxlan id 1 dstport 4790 dev br0",
        first.name
    ));
    let mut collector = netns.collector();
    let snapshot = collector.snapshot(Depth::Full);
    assert_eq!((snapshot.namespaces.len(), collector.scope()), (1, Some(vec![netns.id])));
    let [bridge, port, tunnel] = ["br0", "v0", "vx0"].map(|name| netns.device(&snapshot, name));
    assert_eq!(port.master.as_ref().unwrap().ifindex, bridge.ifindex);
    assert_eq!(port.bridge_port_state.as_deref(), Some("disabled"));
    assert_eq!(tunnel.tunnel_port, Some(4790));
    assert_eq!(tunnel.link.as_ref().unwrap().ifindex, bridge.ifindex);
    let peer = port.link.as_ref().unwrap();
    assert_eq!(peer.netns, Some(first.id));
    assert_eq!(
        peer.ifindex.map(u64::from),
        first.json("ip -j link show far")[0]["ifindex"].as_u64()
    );

    first.sh(&format!("ip link set far netns {}", second.name));
    let snapshot = collector.snapshot(Depth::Tick);
    assert_eq!(netns.device(&snapshot, "v0").link.as_ref().unwrap().netns, Some(second.id));
}

#[test]
fn a_tick_learns_new_devices_and_a_full_snapshot_rereads_the_old() {
    let Some(netns) = Netns::new() else { return };
    let mut collector = netns.collector();
    collector.snapshot(Depth::Full);
    netns.sh("ip link add a0 type veth peer name b0; ethtool -K a0 gro on");
    let tick = collector.snapshot(Depth::Tick);
    assert!(netns.device(&tick, "a0").offloads["rx-gro"]);
    assert!(netns.device(&tick, "a0").driver_stats.is_empty());

    netns.sh("ethtool -K a0 gro off; echo 55 > /proc/sys/net/core/somaxconn");
    let full = collector.snapshot(Depth::Full);
    let device = netns.device(&full, "a0");
    assert!(!device.offloads["rx-gro"]);
    assert_eq!(netns.within(&full).sysctls["net.core.somaxconn"], "55");
    assert_eq!(device.driver_stats.get("rx_queue_0_drops"), Some(0));
    assert_eq!(device.driver_stats.get("rx_queue_0_xdp_bytes"), None);
    let listed = netns.sh("ethtool -S a0");
    assert!(device.driver_stats.iter().all(|(name, n)| listed.contains(&format!("{name}: {n}"))));
}

#[test]
fn silent_neighbours_are_listed_and_known_ones_are_not() {
    let Some(netns) = Netns::new() else { return };
    netns.sh("ip link add a0 type veth peer name b0; ip addr add 10.9.0.1/24 dev a0
              ip link set a0 up; ip link set b0 up; ip neigh add 10.9.0.3 lladdr 2:0:0:0:0:3 dev a0");
    let mut collector = netns.collector();
    collector.snapshot(Depth::Full);
    eventually("the neighbour is listed", || {
        netns.send("10.9.0.2:9", 1);
        let snapshot = collector.snapshot(Depth::Tick);
        let unresolved = netns.within(&snapshot).unresolved.iter();
        unresolved.map(|neighbour| neighbour.address.to_string()).eq(["10.9.0.2"])
    });
}

#[test]
fn conntrack_agrees_with_its_own_tool() {
    let Some(netns) = Netns::new() else { return };
    netns.sh("nft 'add table ip t; add chain ip t c { type filter hook output priority 0; };
                   add rule ip t c ct state new accept'");
    (1..=3).for_each(|port| netns.send(&format!("127.0.0.1:{port}"), 1));
    let listed = netns.sh("conntrack -I -p udp -s 10.0.0.1 -d 10.0.0.2 --sport 1 --dport 2 -t 99
                           conntrack -S");
    let snapshot = netns.collector().snapshot(Depth::Full);
    let conntrack = netns.within(&snapshot).conntrack.as_ref().unwrap();
    assert_eq!(conntrack.entries, Some(4));
    for name in ["insert", "invalid", "drop", "insert_failed"] {
        let values = listed.split_whitespace().filter_map(|word| word.split_once('='));
        let sum = values.filter(|(key, _)| *key == name).map(|(_, n)| n.parse::<u64>().unwrap());
        assert_eq!(conntrack.stats.get(name), Some(sum.sum()), "{name}");
    }
}
