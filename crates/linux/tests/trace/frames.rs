//! Drops of hand-made frames, written to a tap as a virtual machine would.

use std::fs::File;
use std::io::Write;
use std::net::Ipv6Addr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use dropsleuth_core::model::{
    Audience, ETHERTYPE_IPV4, ETHERTYPE_IPV6, IP_PROTOCOL_TCP, IP_PROTOCOL_UDP, Tally,
};
use dropsleuth_linux::trace::Tracer;

use crate::{PATIENCE, only, read_udp, send, sh, with_each_tracer};

const OUR_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const OTHER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
const NO_OFFLOAD: [u8; 10] = [0; 10];

struct Tap(File);

impl Tap {
    #[allow(unsafe_code)]
    fn new() -> Self {
        let file = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
        let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16;
        let mut request = [0; size_of::<libc::ifreq>()];
        request[..4].copy_from_slice(b"tap0");
        request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
        // SAFETY: the request is as large as the struct that the kernel reads and writes.
        assert_eq!(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) }, 0);
        sh("ip link set tap0 address 02:00:00:00:00:01 up; ip address add 10.0.0.1/24 dev tap0");
        Self(file)
    }

    fn write(&mut self, offload: [u8; 10], to: [u8; 6], ethertype: u16, packet: &[u8]) {
        let from = [2, 0, 0, 0, 0, 9];
        let frame = [&offload[..], &to, &from, &ethertype.to_be_bytes(), packet].concat();
        self.0.write_all(&frame).unwrap();
    }
}

fn ipv4(protocol: u8, fragment: u16, payload: &[u8]) -> Vec<u8> {
    let length = 20 + payload.len() as u16;
    let ttl_and_protocol = u16::from_be_bytes([64, protocol]);
    let mut words = [0x4500, length, 1, fragment, ttl_and_protocol, 0, 0x0a00, 9, 0x0a00, 1];
    words[5] = !((words.iter().map(|&word| u32::from(word)).sum::<u32>() % 0xffff) as u16);
    [words.map(u16::to_be_bytes).as_flattened(), payload].concat()
}

fn read_where(tracer: &mut Tracer, wanted: impl Fn(&Tally) -> bool) -> Vec<Tally> {
    tracer.read().into_iter().filter(wanted).collect()
}

#[test]
fn segments_are_worked_out_from_their_size() {
    with_each_tracer(|tracer| {
        let mut tcp = vec![0; 32 + 10_000];
        tcp[12] = 8 << 4;
        let sizes = [66u16, 1000, 34, 16].map(u16::to_ne_bytes);
        let tcp_segmentation = [&[1, 1], sizes.as_flattened()].concat().try_into().unwrap();
        let packet = ipv4(IP_PROTOCOL_TCP, 0, &tcp);
        Tap::new().write(tcp_segmentation, OTHER_MAC, ETHERTYPE_IPV4, &packet);

        let tally = only(read_where(tracer, |it| it.site.audience == Audience::OtherHost));
        assert_eq!((tally.events, tally.packets, tally.site.port), (1, 10, None));
    });
}

#[test]
fn a_frame_that_a_bridge_would_pass_on_is_not_for_another_host() {
    with_each_tracer(|tracer| {
        let mut tap = Tap::new();
        sh("ip link add br0 up type bridge; ip link set tap0 master br0");
        tap.write(NO_OFFLOAD, OTHER_MAC, ETHERTYPE_IPV4, &ipv4(IP_PROTOCOL_UDP, 0, &[0; 8]));
        assert_eq!(only(read_udp(tracer)).site.audience, Audience::Unicast);
    });
}

#[test]
fn ports_are_found_behind_ipv6_extension_headers() {
    with_each_tracer(|tracer| {
        let header = [0x60, 0, 0, 0, 0, 16, 60, 7];
        let addresses = ["fd00::9", "fd00::1"].map(|it| it.parse::<Ipv6Addr>().unwrap().octets());
        let (options, udp) = ([17, 0, 1, 4, 0, 0, 0, 0], [0, 53, 0, 54, 0, 8, 0, 0]);
        let packet = [&header, addresses.as_flattened(), &options, &udp].concat();
        Tap::new().write(NO_OFFLOAD, OTHER_MAC, ETHERTYPE_IPV6, &packet);

        let example = only(only(read_udp(tracer)).examples);
        assert_eq!(example.flow.unwrap().to_string(), "udp [fd00::9]:53 > [fd00::1]:54");
        assert_eq!((example.ttl, example.length), (Some(7), 56));
    });
}

#[test]
fn a_queued_fragments_tree_link_is_not_taken_for_a_device() {
    const EXPERIMENTAL: u8 = 253;
    with_each_tracer(|tracer| {
        let mut tap = Tap::new();
        sh("echo 1 >/proc/sys/net/ipv4/ipfrag_time");
        for offset in [2, 4, 6, 8, 10] {
            let fragment = ipv4(EXPERIMENTAL, 0x2000 | offset, &[0; 8]);
            tap.write(NO_OFFLOAD, OUR_MAC, ETHERTYPE_IPV4, &fragment);
        }
        let (started, mut expired) = (Instant::now(), 0);
        while expired < 5 {
            assert!(started.elapsed() < PATIENCE, "saw only {expired} fragments");
            tracer.wait(Duration::from_millis(100));
            for tally in read_where(tracer, |it| it.site.ip_protocol == Some(EXPERIMENTAL)) {
                assert_eq!(tally.device.is_some(), tally.site.netns.is_some(), "{tally:#?}");
                assert_eq!(tally.device.as_deref().unwrap_or("tap0"), "tap0");
                expired += tally.packets;
            }
        }
    });
}

#[test]
fn a_flood_of_ethertypes_overflows_without_losing_counts_or_harming_other_causes() {
    with_each_tracer(|tracer| {
        let mut tap = Tap::new();
        for ethertype in 0xa000..0xa000 + 9000 {
            tap.write(NO_OFFLOAD, OUR_MAC, ethertype, &[0; 46]);
        }
        send("127.0.0.1:0", "127.0.0.1:9", 3);

        let (flood, others): (Vec<_>, Vec<_>) =
            tracer.read().into_iter().partition(|tally| tally.site.ethertype >= 0xa000);
        assert_eq!(flood.iter().map(|tally| tally.packets).sum::<u64>(), 9000);
        assert_eq!(flood.iter().filter(|tally| tally.site.overflow).count(), 1);
        assert!(flood.iter().all(|it| it.site.netns.is_some() && !it.site.function.is_empty()));
        assert!(others.iter().any(|tally| tally.site.port == Some(9) && tally.packets == 3));
    });
}
