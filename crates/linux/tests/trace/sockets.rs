//! Drops of what sockets send.

use std::net::{TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixDatagram;
use std::thread;
use std::time::{Duration, Instant};

use dropsleuth_core::model::{Audience, ETHERTYPE_IPV6, IP_PROTOCOL_TCP};
use rustix::net::sockopt;

use crate::{
    PATIENCE, enter_new_namespace, firewall, kernel_is_at_least, only, read_udp, send, sh,
    with_each_tracer,
};

#[test]
fn a_full_socket_is_counted_exactly_and_described() {
    with_each_tracer(|tracer| {
        let receiver = UdpSocket::bind("127.0.0.1:7000").unwrap();
        sockopt::set_socket_recv_buffer_size(&receiver, 8192).unwrap();
        send("127.0.0.1:7001", "127.0.0.1:7000", 500);
        receiver.set_nonblocking(true).unwrap();
        let received = (0..500).take_while(|_| receiver.recv(&mut [0; 100]).is_ok()).count();

        let tally = only(read_udp(tracer));
        assert_eq!(tally.packets, 500 - received as u64);
        assert_eq!(tally.site.function, "udp_queue_rcv_one_skb");
        let reason = tracer.describe().reasons.then_some("SOCKET_RCVBUFF");
        assert_eq!(tally.site.reason.as_deref(), reason);
        assert_eq!((tally.site.port, tally.site.ifindex), (Some(7000), Some(1)));
        let example = &tally.examples[0];
        assert_eq!(example.flow.unwrap().to_string(), "udp 127.0.0.1:7001 > 127.0.0.1:7000");
        assert_eq!((example.length, example.ttl), (128, Some(64)));
        assert_eq!(example.socket.is_some(), reason.is_some() && kernel_is_at_least(6, 11));
        if let Some(socket) = &example.socket {
            let inode = rustix::fs::fstat(receiver.as_fd()).unwrap().st_ino;
            assert_eq!(tally.site.socket, Some(inode));
            assert_eq!((socket.local, socket.remote), (receiver.local_addr().ok(), None));
            assert_eq!((socket.limit, example.buffer_chosen), (Some(16384), Some(true)));
            assert_eq!(socket.queued, Some(received as u64 * u64::from(example.true_size)));
        }
        assert_eq!(read_udp(tracer), []);
    });
}

#[test]
fn a_closed_port_is_named_for_ipv6_and_tcp() {
    with_each_tracer(|tracer| {
        send("[::1]:0", "[::1]:9", 7);
        let tally = only(read_udp(tracer));
        assert_eq!((tally.events, tally.site.port), (7, Some(9)));
        assert_eq!((tally.site.ethertype, tally.device.as_deref()), (ETHERTYPE_IPV6, Some("lo")));

        TcpStream::connect("127.0.0.1:81").unwrap_err();
        let tallies = tracer.read();
        let syn = tallies.iter().find(|tally| tally.site.port == Some(81)).unwrap();
        assert_eq!(syn.site.ip_protocol, Some(IP_PROTOCOL_TCP));
        assert_eq!(
            (syn.site.function.as_str(), syn.examples[0].tcp_flags),
            ("tcp_v4_rcv", Some(2))
        );
    });
}

#[test]
fn firewall_drops_name_no_socket_and_only_a_services_port() {
    for hook in ["input", "output"] {
        with_each_tracer(|tracer| {
            firewall(hook);
            sh("nft add rule inet t c udp dport 40000-40001 drop");
            for port in [9, 10, 40000, 40001] {
                send("127.0.0.1:0", &format!("127.0.0.1:{port}"), 20);
            }
            let tallies = read_udp(tracer);
            let counts: Vec<_> = tallies.iter().map(|it| (it.site.port, it.packets)).collect();
            // Only the reason tells that a firewall did it.
            match tracer.describe().reasons {
                true => assert_eq!(counts, [(None, 40), (Some(9), 20), (Some(10), 20)]),
                false => assert_eq!(counts, [(None, 80)]),
            }
            for tally in tallies {
                assert_eq!((tally.site.socket, tally.site.audience), (None, Audience::Unicast));
            }
        });
    }
}

#[test]
#[allow(unsafe_code)]
fn a_merged_buffer_counts_as_its_segments() {
    with_each_tracer(|tracer| {
        firewall("output");
        let sender = UdpSocket::bind("127.0.0.1:0").unwrap();
        let size: libc::c_int = 1000;
        // SAFETY: the option's value is the four bytes of `size`.
        let status = unsafe {
            let value = (&raw const size).cast();
            libc::setsockopt(sender.as_raw_fd(), libc::SOL_UDP, libc::UDP_SEGMENT, value, 4)
        };
        assert_eq!(status, 0);
        sender.send_to(&[0; 9500], "127.0.0.1:9").unwrap_err();
        let tally = only(read_udp(tracer));
        assert_eq!((tally.events, tally.packets), (1, 10));
    });
}

#[test]
fn sent_multicast_and_broadcast_are_for_a_group() {
    with_each_tracer(|tracer| {
        sh("ip link add v0 type veth peer name v1; ip address add 10.0.0.1/24 brd + dev v0
            ip link set v0 up; ip link set v1 up; ip route add default dev v0
            tc qdisc add dev v0 root tbf rate 1mbit burst 64 limit 64");
        for group in ["239.1.1.1:9", "255.255.255.255:9", "10.0.0.255:9"] {
            send("10.0.0.1:0", group, 3);
            let tallies = read_udp(tracer);
            assert!(tallies.iter().any(|it| it.device.as_deref() == Some("v0") && it.packets == 3));
            assert!(tallies.iter().all(|it| it.site.audience == Audience::Group), "{tallies:#?}");
        }
    });
}

#[test]
fn other_namespaces_are_left_out_and_unix_buffers_are_no_packets() {
    with_each_tracer(|tracer| {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        enter_new_namespace();
        send("127.0.0.1:0", "127.0.0.1:9", 5);
        assert_eq!(read_udp(tracer), []);

        sender.send(b"never read").unwrap();
        drop(receiver);
        // Another test's child process may hold the socket open until it has started.
        let started = Instant::now();
        while !tracer.read().iter().any(|it| it.site.netns.is_some() && it.site.ethertype == 0) {
            assert!(started.elapsed() < PATIENCE);
            tracer.wait(Duration::from_millis(100));
        }
    });
}

#[test]
fn waiting_ends_with_a_new_site_but_not_with_a_known_one() {
    with_each_tracer(|tracer| {
        let started = Instant::now();
        thread::scope(|scope| {
            scope.spawn(|| send("127.0.0.1:0", "127.0.0.1:4009", 1));
            while !tracer.wait(PATIENCE).iter().any(|site| site.port == Some(4009)) {
                assert!(started.elapsed() < PATIENCE);
            }
        });
        assert!(started.elapsed() < PATIENCE);
        send("127.0.0.1:0", "127.0.0.1:4009", 1);
        assert!(tracer.wait(Duration::from_millis(20)).iter().all(|it| it.port != Some(4009)));
    });
}

#[test]
fn a_port_scan_spills_without_losing_counts_and_its_keys_are_reclaimed() {
    with_each_tracer(|tracer| {
        let probe = |port: u16| send("127.0.0.1:0", &format!("127.0.0.1:{port}"), 1);
        let full = UdpSocket::bind("127.0.0.1:20000").unwrap();
        sockopt::set_socket_recv_buffer_size(&full, 4096).unwrap();
        for port in 1..=1500 {
            probe(port);
        }
        send("127.0.0.1:0", "127.0.0.1:20000", 100);
        let (full, scan): (Vec<_>, Vec<_>) =
            read_udp(tracer).into_iter().partition(|tally| tally.site.port == Some(20000));
        assert_eq!(full.len(), 1, "another cause keeps its detail");
        assert_eq!(scan.iter().map(|tally| tally.packets).sum::<u64>(), 1500);
        assert!(scan.iter().any(|tally| tally.site.port.is_none()));
        assert!(scan.iter().all(|tally| !tally.site.overflow && !tally.examples.is_empty()));

        // Go on until the port is named again, and the old keys have had time to go.
        let started = Instant::now();
        let mut named_since = None;
        while named_since.is_none_or(|since: Instant| since.elapsed().as_millis() < 1200) {
            assert!(started.elapsed() < PATIENCE, "the scan's keys were never reclaimed");
            probe(15_000);
            let tally = only(read_udp(tracer));
            assert_eq!(tally.packets, 1);
            named_since = named_since.or(tally.site.port.map(|_| Instant::now()));
            thread::sleep(Duration::from_millis(50));
        }
    });
}
