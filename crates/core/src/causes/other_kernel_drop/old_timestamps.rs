//! TCP refused data because its timestamp was older than one that it had seen (PAWS).

use crate::causes::prelude::*;
use crate::model::{ETHERTYPE_IPV6, Example};

const SITES: &[Site] = &[Site::reason("TCP_RFC7323_PAWS")];
const REASONLESS: &[Site] = &[Site::function("tcp_validate_incoming"), Site::function("tcp_drop*")];
const REFUSED: Counter = Protocol("TcpExtPAWSEstab");
/// Kernels that have it keep old acknowledgements out of the reason and the counter above.
const OLD_ACKS: Counter = Protocol("TcpExtPAWSOldAck");
/// A segment that its own retransmission overtook is refused once; a stalled one, again and again.
const REPEATED: u64 = 3;
const PUSH: u8 = 0x08;

pub fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for spot in view.namespace_spots() {
        let is_data_only = OLD_ACKS.change(view, spot).is_some();
        let is_data = |drops: &TracedDrops| {
            is_data_only || drops.examples.iter().any(|it| carries_data(it, drops.site.ethertype))
        };
        let is_rise = REFUSED.change(view, spot).is_some_and(|change| !change.is_total());
        let signature = Signature { sites: SITES, shared_sites: REASONLESS, ..Signature::NONE };
        let signature = match is_data_only && is_rise {
            true => Signature { counters: &[REFUSED], ..signature },
            false if view.is_traced() => Signature { hints: &[REFUSED], ..signature },
            false => continue,
        };
        let Some(loss) = ledger.claim_where(spot, &signature, u64::MAX, is_data) else { continue };
        if loss.packets < REPEATED {
            ledger.set_aside("duplicate, late or closing TCP segments", loss.packets);
            continue;
        }
        let loss = loss.on_its_device();
        let finding = ledger.book(Cause::OTHER_KERNEL_DROP, &loss);
        // Heavy reordering of duplicates looks the same.
        finding.confidence = Confidence::Likely;
        finding.place.direction = Some(Direction::Ingress);
        finding.path = view.lost_after(loss.spot, "TCP timestamp check");
        finding.summary = format!(
            "TCP refused {} whose timestamps were older than one that their connection had seen \
             (PAWS); it stalls until the sender's clock catches up.",
            count(loss.packets, "segment"),
        );
        finding.remedy(
            "Fix what sets the sender's timestamps back: a proxy or load balancer that rewrites \
             them, or a restored VM. Or set net.ipv4.tcp_timestamps=0 at one end and reconnect.",
            None,
        );
        finding.next_step(
            "See whether TS val steps back within one connection.",
            view.command(spot, "tcpdump -nn -c 200 -i any tcp"),
        );
    }
}

fn carries_data(example: &Example, ethertype: u16) -> bool {
    const LONGEST_TCP_HEADER: u32 = 60;
    let ip_header = if ethertype == ETHERTYPE_IPV6 { 40 } else { 20 };
    example.tcp_flags.is_some_and(|flags| flags & PUSH != 0)
        || example.length > ip_header + LONGEST_TCP_HEADER
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lost(scene: Scene) -> Vec<Option<u64>> {
        crate::diagnose(&scene.build()).losses().map(|finding| finding.packets).collect()
    }

    fn refused(reason: &str, segments: u64, length: u32) -> Scene {
        let scene = Scene::traced().drops(reason, "tcp_validate_incoming", segments);
        scene.tally(|tally| tally.examples.push(Example { length, ..Example::default() }))
    }

    #[test]
    fn refused_data_is_loss() {
        assert_eq!(lost(refused("TCP_RFC7323_PAWS", 7, 1052)), [Some(7)]);
        let counted = Scene::counters().protocol("TcpExtPAWSEstab", 7);
        assert_eq!(lost(counted.protocol("TcpExtPAWSOldAck", 90)), [Some(7)]);
    }

    #[test]
    fn old_acknowledgements_and_a_late_duplicate_are_not() {
        for scene in [
            refused("TCP_RFC7323_PAWS", 90, 64),
            refused("TCP_RFC7323_PAWS_ACK", 90, 52).protocol("TcpExtPAWSOldAck", 90),
            refused("TCP_RFC7323_PAWS", 1, 1052),
            Scene::counters().protocol("TcpExtPAWSEstab", 90),
            Scene::pasted().protocol("TcpExtPAWSEstab", 90).protocol("TcpExtPAWSOldAck", 0),
        ] {
            assert_eq!(lost(scene), []);
        }
    }
}
