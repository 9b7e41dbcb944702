//! `udp --sweep-size`: the largest packet that gets through, by bisection.

use std::time::Duration;

use anyhow::{Result, ensure};
use dropsleuth_core::report::{Cause, Confidence, Finding, Place, Severity};
use dropsleuth_core::text::number;
use dropsleuth_linux::socket::never_fragment;
use rustix::io::Errno;
use rustix::net::sockopt;
use serde::{Deserialize, Serialize};

use super::{Session, out_of_turn, udp};
use crate::limits::LARGEST_DATAGRAM;
use crate::net::{self, GiveUp};
use crate::wire::{Datagram, Reply, Request};

/// A size fails only if all of these are lost, so that random loss does not pass for a limit.
const ROUNDS: u64 = 3;
const PACKETS_PER_ROUND: u64 = 6;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sweep {
    /// With its IP header: the path's MTU.
    pub largest_packet: u32,
    pub largest_payload: u32,
    /// What this host takes the path's MTU to be, after any ICMP that the sweep provoked.
    pub assumed_mtu: u32,
    /// Packets that left this host and were too large to arrive.
    pub lost: u64,
}

pub fn run(session: Session, stop: GiveUp) -> Result<Sweep> {
    let to = session.address;
    let socket = net::udp_socket(None, to)?;
    never_fragment(&socket, to.is_ipv6())?;
    let (mut flow, mut lost) = (0, 0);
    let mut passes = |size: u32| -> Result<bool> {
        let mut bytes = vec![0; size as usize];
        flow += 1;
        for round in 0..ROUNDS {
            ensure!(!stop(), "interrupted before the sweep was complete");
            for sequence in round * PACKETS_PER_ROUND..(round + 1) * PACKETS_PER_ROUND {
                match udp::send(
                    &socket,
                    to,
                    Datagram { session: session.id, flow, sequence },
                    &mut bytes,
                ) {
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::MSGSIZE) => {
                        return Ok(false);
                    }
                    sent => sent?,
                };
            }
            session.let_arrive(Duration::from_millis(20));
            let Reply::Counted(flows) = session.ask(&Request::Count)? else {
                return Err(out_of_turn());
            };
            if flows.contains_key(&flow) {
                return Ok(true);
            }
        }
        lost += ROUNDS * PACKETS_PER_ROUND;
        Ok(false)
    };
    let (mut good, mut bad) = (Datagram::LENGTH as u32, u32::from(LARGEST_DATAGRAM) + 1);
    ensure!(
        passes(good)?,
        "not even small datagrams reach {to}; is its UDP port open as well as TCP?"
    );
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        *(if passes(middle)? { &mut good } else { &mut bad }) = middle;
    }
    // A path that died on the way would have failed every size from then on.
    ensure!(passes(good)?, "datagrams stopped reaching {to} during the sweep, so it shows no size");
    let route = net::udp_socket(None, to)?;
    route.connect(to)?;
    let (headers, mtu) = match to.is_ipv6() {
        true => (48, sockopt::ipv6_mtu(&route)?),
        false => (28, sockopt::ip_mtu(&route)?),
    };
    session.finish()?;
    Ok(Sweep { largest_packet: good + headers, largest_payload: good, assumed_mtu: mtu, lost })
}

impl Sweep {
    /// A narrow path is a fault only if the sender is not told of it.
    pub fn finding(&self, place: Place) -> Option<Finding> {
        let mut finding =
            Finding::new(Cause::MTU_EXCEEDED, Confidence::Likely, Some(self.lost), place);
        let (largest, assumed) =
            (number(self.largest_packet.into()), number(self.assumed_mtu.into()));
        finding.cite(
            format!("{largest} bytes arrived; one byte more never did"),
            "probe: counted by the receiver",
        );
        if self.assumed_mtu > self.largest_packet {
            finding.summary = format!(
                "Packets over {largest} bytes vanish, and no ICMP tells this host, which goes on sending up to {assumed}."
            );
            finding.remedy(
                format!(
                    "Raise the MTU of the narrow link, let ICMP \"packet too big\" through, or lower this host's MTU to {}.",
                    self.largest_packet
                ),
                None,
            );
        } else {
            finding.severity = Severity::Harmless;
            finding.summary = format!("The path carries {largest} bytes, and this host knows it.");
        }
        (self.lost > 0).then_some(finding)
    }
}
