//! What a traced frame carries.

use std::fmt;
use std::net::IpAddr;

use dropsleuth_core::model::ETHERTYPE_ARP;
use dropsleuth_linux::stream::Frame;
use dropsleuth_packets::decode::{Decoder, Flow, Tcp, Transport, protocol};
use dropsleuth_packets::file::LinkType;
use serde::Serialize;
use serde_with::skip_serializing_none;

const TCP_FLAGS: [(u8, &str); 4] =
    [(Tcp::SYN, "SYN"), (Tcp::FIN, "FIN"), (Tcp::RST, "RST"), (Tcp::ACK, "ACK")];

/// The innermost flow. The field names are keys of the JSON.
#[skip_serializing_none]
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Contents {
    /// Of the whole frame, with an Ethernet header.
    pub length: u32,
    ethertype: Option<u16>,
    ip_protocol: Option<u8>,
    source: Option<IpAddr>,
    destination: Option<IpAddr>,
    source_port: Option<u16>,
    destination_port: Option<u16>,
    tcp_flags: Option<String>,
    tunnel: Option<Tunnel>,
    #[serde(skip)]
    flow: Option<Flow>,
}

#[derive(Debug, PartialEq, Serialize)]
struct Tunnel {
    /// Outermost first.
    kinds: Vec<&'static str>,
    source: IpAddr,
    destination: IpAddr,
}

impl Contents {
    pub fn of(frame: &Frame, decoder: &Decoder) -> Self {
        let ethertype =
            frame.bytes.get(12..14).map(|type_| u16::from_be_bytes([type_[0], type_[1]]));
        let (source, destination) = frame.outer.unzip();
        let outer =
            Self { length: frame.length, ethertype, source, destination, ..Self::default() };
        let Ok(packet) = decoder.decode(LinkType::ETHERNET, &frame.bytes, frame.length) else {
            return outer;
        };
        let flow = packet.flow;
        let has_ports = matches!(packet.transport, Transport::Tcp(_) | Transport::Udp);
        let kinds: Vec<_> = packet.tunnels().iter().map(|tunnel| tunnel.kind.name()).collect();
        let ends = frame.outer.filter(|_| !kinds.is_empty());
        let is_later_fragment =
            !has_ports && matches!(flow.protocol, protocol::TCP | protocol::UDP);
        Self {
            ip_protocol: Some(flow.protocol),
            source: Some(flow.source()),
            destination: Some(flow.destination()),
            source_port: has_ports.then_some(flow.source_port),
            destination_port: has_ports.then_some(flow.destination_port),
            tcp_flags: match packet.transport {
                Transport::Tcp(tcp) => {
                    let set = TCP_FLAGS.iter().filter(|(flag, _)| tcp.has(*flag));
                    Some(set.map(|(_, name)| *name).collect::<Vec<_>>().join(","))
                }
                _ => None,
            },
            tunnel: ends.map(|(source, destination)| Tunnel { kinds, source, destination }),
            flow: (!is_later_fragment).then_some(flow),
            ..outer
        }
    }
}

impl fmt::Display for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.flow, self.source.zip(self.destination), self.ethertype) {
            (Some(flow), ..) => write!(f, "{flow}")?,
            (_, Some((from, to)), _) if self.ip_protocol.is_some() => {
                write!(f, "fragment {from} > {to}")?;
            }
            (_, Some((from, to)), _) => write!(f, "IP {from} > {to}")?,
            (.., Some(ETHERTYPE_ARP)) => f.write_str("ARP")?,
            (.., Some(ethertype)) => write!(f, "ethertype {ethertype:#06x}")?,
            (.., None) => f.write_str("no network packet")?,
        }
        if let Some(flags) = &self.tcp_flags {
            write!(f, " [{flags}]")?;
        }
        match &self.tunnel {
            Some(Tunnel { kinds, source, destination }) => {
                write!(f, " in {} {source} > {destination}", kinds.join("+"))
            }
            None => Ok(()),
        }
    }
}
