//! Reading, writing and decoding, on good input and bad.

mod support;

use std::io::Write;

use dropsleuth_packets::decode::{Checksum, Decoder, Transport, Undecoded};
use dropsleuth_packets::file::{LinkType, ReadError, Reader};
use dropsleuth_packets::{Filter, Options, analyse};
use proptest::prelude::*;
use support::path::{Dice, Fault, Path, Point};
use support::traffic::{self, Flow, Protocol};
use support::wire::{Body, Datagram, Sum, Wrap};

const DATAGRAM: Datagram = Datagram {
    from: (1, 4000),
    to: (2, 53),
    ipv6: false,
    id: 7,
    ttl: 64,
    body: Body::Udp { number: 1 },
    len: 2000,
    sum: Sum::Right,
};

fn captures() -> Vec<Vec<u8>> {
    let point = |wraps: &[Wrap]| Point {
        wraps: wraps.to_vec(),
        snap_len: Some(190),
        merges: true,
        ..Point::default()
    };
    let points =
        vec![point(&[Wrap::Geneve, Wrap::Vlan]), point(&[Wrap::Erspan]), point(&[Wrap::Mpls])];
    let mut path = Path::new(points, vec![(0, Fault::Random(10))], vec![Vec::new(); 3], 1);
    let dice = &mut Dice(4);
    let mut flows = [Protocol::Tcp, Protocol::Tcp, Protocol::Udp, Protocol::Ping]
        .map(|it| Flow::new(it, dice.below(99) as u32, dice));
    traffic::run(&mut path, &mut flows, 8);
    path.files.into_iter().map(|file| file.finish().unwrap()).collect()
}

/// The number of frames, and whether the file was cut short.
fn read(bytes: &[u8]) -> Result<(u64, bool), ReadError> {
    let (mut reader, mut frames) = (Reader::new(bytes)?, 0);
    while let Some(frame) = reader.next_frame()? {
        frames = frame.number;
    }
    Ok((frames, reader.cut_short()))
}

/// A classic pcap file of raw IP packets, one each millisecond.
fn pcap(packets: &[Vec<u8>]) -> Vec<u8> {
    let words = |words: &[u32]| words.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<u8>>();
    let mut file = words(&[0xa1b2_c3d4, 0x0004_0002, 0, 0, 65_535, 101]);
    for (packet, index) in packets.iter().zip(0..) {
        file.extend(words(&[1, index * 1000, packet.len() as u32, packet.len() as u32]));
        file.extend(packet);
    }
    file
}

#[test]
fn compressed_files_read_the_same_also_when_cut() {
    let plain = captures().remove(0);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&plain).unwrap();
    let (frames, _) = read(&plain).unwrap();
    for packed in [gzip.finish().unwrap(), zstd::encode_all(&plain[..], 1).unwrap(), plain] {
        assert_eq!(read(&packed.repeat(2)).unwrap(), (2 * frames, false));
        let (whole, cut) = read(&packed.repeat(2)[..2 * packed.len() - 30]).unwrap();
        assert!(cut && (frames..2 * frames).contains(&whole));
    }
}

#[test]
fn an_impossible_length_is_refused() {
    let mut file = pcap(&[DATAGRAM.packet(), DATAGRAM.packet()]);
    assert_eq!(read(&file).unwrap(), (2, false));
    file[32..36].copy_from_slice(&0x7fff_ffff_u32.to_le_bytes());
    assert!(matches!(read(&file), Err(ReadError::Damaged { frame: 0, .. })));
}

#[test]
fn checksums_are_wrong_only_when_finished_and_whole() {
    let verdict = |sum, kept: usize| {
        let frame = Datagram { sum, ..DATAGRAM }.frame(&[Wrap::Vxlan]);
        let kept = &frame[..kept.min(frame.len())];
        Decoder::default()
            .decode(LinkType::ETHERNET, kept, frame.len() as u32)
            .map(|it| it.checksum(kept))
    };
    assert_eq!(verdict(Sum::Right, 9000), Ok(Checksum::Good));
    assert_eq!(verdict(Sum::Wrong, 9000), Ok(Checksum::BadInner));
    assert_eq!(verdict(Sum::Unfinished, 9000), Ok(Checksum::Unknown));
    assert_eq!(verdict(Sum::Wrong, 200), Ok(Checksum::Unknown));
    assert_eq!(verdict(Sum::Wrong, 70), Err(Undecoded::Cut { tcp: false }));
}

#[test]
fn the_headers_of_arp_in_a_tunnel_are_enough_to_tell_it_from_a_cut_packet() {
    let mut frame = DATAGRAM.frame(&[Wrap::Vxlan]);
    frame[62..64].copy_from_slice(&[8, 6]);
    let (decoder, len) = (Decoder::default(), frame.len() as u32);
    frame.truncate(decoder.headers_len(LinkType::ETHERNET, &frame, len));
    assert_eq!(frame.len(), 50 + 14 + 28);
    assert_eq!(decoder.decode(LinkType::ETHERNET, &frame, len).err(), Some(Undecoded::NotIp));
}

#[test]
fn a_tunnel_on_another_port_opens_when_named() {
    let mut frame = DATAGRAM.frame(&[Wrap::Vxlan]);
    frame[36..38].copy_from_slice(&9999_u16.to_be_bytes());
    let port = |vxlan_ports| {
        let packet = Decoder { vxlan_ports, ..Decoder::default() }
            .decode(LinkType::ETHERNET, &frame, 0)
            .unwrap();
        assert_eq!(packet.transport, Transport::Udp);
        packet.flow.destination_port
    };
    assert_eq!((port(vec![]), port(vec![9999])), (9999, 53));
}

#[test]
fn a_datagram_is_lost_with_any_of_its_fragments() {
    let whole: Vec<_> = (0..10).map(|id| Datagram { id, ..DATAGRAM }.packet()).collect();
    let fragments = |packet: &Vec<u8>| {
        [(20..1020, 0x2000_u16), (1020..packet.len(), 125)].map(|(range, field)| {
            let mut fragment = [&packet[..20], &packet[range]].concat();
            let len = fragment.len() as u16;
            fragment[2..4].copy_from_slice(&len.to_be_bytes());
            fragment[6..8].copy_from_slice(&field.to_be_bytes());
            fragment
        })
    };
    let mut cut: Vec<_> = whole.iter().flat_map(fragments).collect();
    cut.remove(9);
    let analysis =
        analyse(&support::sources([pcap(&whole), pcap(&cut)]), &Options::default()).unwrap();
    assert_eq!((analysis.hops[0].forward.packets, analysis.hops[0].forward.lost), (10, 1));
}

#[test]
fn duplicates_and_reordering_are_counted_and_are_no_loss() {
    let sent: Vec<_> = (1..=20).map(|id| Datagram { id, ..DATAGRAM }.packet()).collect();
    let mut arrived = sent.clone();
    arrived.swap(3, 4);
    arrived.insert(10, sent[10].clone());
    let analysis =
        analyse(&support::sources([pcap(&sent), pcap(&arrived)]), &Options::default()).unwrap();
    let crossing = &analysis.hops[0].forward;
    assert_eq!((crossing.lost, crossing.reordered, crossing.duplicated), (0, 1, 1));
}

#[test]
fn datagrams_that_offload_cut_up_are_not_called_lost() {
    let datagrams = |count, len| {
        (1..=count).map(|id| Datagram { id, len, ..DATAGRAM }.packet()).collect::<Vec<_>>()
    };
    let small = datagrams(3, 40);
    let around = |middle: Vec<Vec<u8>>| pcap(&[&small[..2], &middle, &small[2..]].concat());
    let lost = |arrived| {
        let sources = support::sources([around(datagrams(5, 4800)), around(arrived)]);
        analyse(&sources, &Options::default()).unwrap().hops[0].forward.lost
    };
    assert_eq!((lost(datagrams(20, 1200)), lost(Vec::new())), (0, 5));
}

#[test]
fn filters_look_inside_tunnels() {
    let flow = Decoder::default()
        .decode(LinkType::ETHERNET, &DATAGRAM.frame(&[Wrap::Geneve]), 0)
        .unwrap()
        .flow;
    let matches = |text: &str| text.parse::<Filter>().map(|filter| filter.matches(&flow));
    for text in [
        "UDP port 53",
        "host 10.0.0.2 and not (tcp or icmp)",
        "net 10.0.0.0/30",
        "tcp || port 4000",
    ] {
        assert_eq!(matches(text), Ok(true), "{text}");
    }
    for text in ["port 6081", "tcp port 53", "net 10.0.0.4/30", "host ::1", "!udp"] {
        assert_eq!(matches(text), Ok(false), "{text}");
    }
    for text in ["", "port", "(udp", "udp udp", "net 10.0.0.0/33", "vlan 5"] {
        assert!(matches(text).is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn damaged_captures_never_panic(seed: u64, damage in 1_usize..200) {
        let (dice, mut files) = (&mut Dice(seed), captures());
        // Damage to the framing ends the reading early, so most of it goes inside the frames.
        for file in &mut files {
            let mut frames = Vec::new();
            let mut at = 0;
            while at < file.len() {
                let len = u32::from_le_bytes(file[at + 4..at + 8].try_into().unwrap()) as usize;
                frames.extend((file[at] == 6).then_some((at, len)));
                at += len;
            }
            for _ in 0..damage {
                let (at, len) = dice.pick(&frames);
                let offset = match dice.below(400) {
                    0 => dice.below(len as u64),
                    1..=30 => dice.pick(&[12, 13, 14, 15, 16, 19, 24, 25, 27]),
                    _ => 28 + dice.below(len as u64 - 32),
                };
                let any = dice.below(256) as u8;
                file[at + offset as usize] = dice.pick(&[0, 0xff, 0x80, any, any]);
            }
        }
        let sources = support::sources(files);
        let options = Options { sketch: true, batch: dice.pick(&[7, 1000]), ..Options::default() };
        let _ = analyse(&sources[..1], &options);
        let _ = analyse(&sources, &options);
    }
}
