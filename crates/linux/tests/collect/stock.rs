//! What needs a stock kernel's modules, and may change the whole host. `make test-kernels` runs it.

use std::net::UdpSocket;

use dropsleuth_linux::collect::Depth;

use crate::support::Netns;

fn guest() -> Netns {
    assert!(std::env::var_os("DROPSLEUTH_DISPOSABLE_HOST").is_some(), "needs scripts/guest.sh");
    Netns::new().unwrap()
}

#[test]
#[ignore = "needs a guest"]
fn observing_loads_no_module_and_says_which_would_help() {
    let netns = guest();
    netns.sh("modprobe nf_conntrack");
    let socket = netns.run(|| UdpSocket::bind("127.0.0.1:53").unwrap());
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 8192).unwrap();
    let mut collector = netns.collector();
    assert_eq!(collector.snapshot(Depth::Full).unchecked, []);
    netns.send("127.0.0.1:53", 100);

    let without = collector.snapshot(Depth::Full);
    let modules = netns.sh("cat /proc/modules");
    assert!(!modules.contains("_diag") && !modules.contains("netlink"), "{modules}");
    assert!(without.unchecked[0].needs.ends_with("modprobe udp_diag"), "{:?}", without.unchecked);
    assert_eq!(netns.within(&without).conntrack.as_ref().unwrap().stats.get("drop"), Some(0));

    netns.sh("modprobe udp_diag");
    let with = collector.snapshot(Depth::Full);
    let [before, after] = [&without, &with].map(|snapshot| &netns.within(snapshot).sockets[0]);
    assert_eq!((before.limit, after.limit), (None, Some(16384)));
    assert_eq!((before.drops, before.queued), (after.drops, after.queued));
    assert_eq!((before.local, before.inode), (after.local, after.inode));
}

#[test]
#[ignore = "needs a guest"]
fn qdiscs_bonds_and_tunnels_from_modules() {
    let netns = guest();
    netns.sh(
        "ip link add v0 type veth peer name v1; ip link add g0 type geneve id 1 remote 10.9.0.2
              ip link add bond0 type bond mode active-backup
              ip link set v0 master bond0; ip link set v1 master bond0; ip link set bond0 up
              tc qdisc add dev v0 root netem limit 7 loss 2.5% rate 8mbit
              tc qdisc add dev v1 root fq limit 70 flow_limit 5
              tc qdisc add dev g0 root fq_codel limit 99",
    );
    let snapshot = netns.collector().snapshot(Depth::Full);
    let [v0, v1, g0] = ["v0", "v1", "g0"].map(|name| netns.device(&snapshot, name));
    let [netem, fq, codel] = [v0, v1, g0].map(|device| &device.qdiscs[0]);
    assert_eq!(["limit", "loss_ppm", "rate"].map(|n| netem.options[n]), [7, 25_000, 1_000_000]);
    assert_eq!(["limit", "flow_limit"].map(|name| fq.options[name]), [70, 5]);
    assert_eq!((fq.stats.get("flows_plimit"), codel.options["limit"]), (Some(0), 99));
    assert_eq!(g0.tunnel_port, Some(6081));
    let mut standby = [v0.bond_backup, v1.bond_backup];
    standby.sort();
    assert_eq!(standby, [Some(false), Some(true)]);
}

#[test]
#[ignore = "needs a guest"]
fn the_kernel_log_gives_new_network_messages_once() {
    let netns = guest();
    let mut collector = netns.collector();
    assert_eq!(collector.snapshot(Depth::Full).log, []);
    let set_limit = |limit| std::fs::write("/proc/sys/net/netfilter/nf_conntrack_max", limit);
    netns.sh("modprobe nf_conntrack");
    set_limit("1").unwrap();
    netns.sh("for port in 1 2 3; do
                  conntrack -I -p udp -s 10.0.0.1 -d 10.0.0.2 --sport 1 --dport $port -t 99 || true
              done");
    set_limit("65536").unwrap();
    let mut full = || {
        let log = collector.snapshot(Depth::Tick).log;
        log.iter().filter(|line| line.text.contains("table full")).count()
    };
    assert_eq!([full(), full()], [1, 0]);
}
