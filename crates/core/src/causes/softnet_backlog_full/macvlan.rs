//! Multicast and broadcast frames wait in one queue for all macvlans of a device, and it was full.

use crate::causes::prelude::*;
use crate::model::Audience;
use crate::view::DeviceView;

/// Only frames that some macvlan listens for are queued, so all that are dropped were wanted.
const SIGNATURE: Signature = Signature {
    sites: &[Site::function("macvlan_broadcast_enqueue")],
    // The compiler may merge the two functions.
    shared_sites: &[Site::function("macvlan_handle_frame")],
    counters: &[],
    hints: &[Link("rx_dropped")],
};
const UNHANDLED: &[Site] =
    &[Site::reason("UNHANDLED_PROTO"), Site::function("__netif_receive_skb_core")];
/// Also the only length before Linux 5.11.
const DEFAULT_LENGTH: u64 = 1000;
const LONGEST_BURST: u64 = 50_000;
/// LLDP and spanning tree raise the same counter, by a frame every second or two.
const TRICKLE_PER_SECOND: f64 = 2.0;

pub fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let macvlans = view.devices().filter(|(_, it)| it.is_kind("macvlan") || it.is_kind("macvtap"));
    let mut macvlans: Vec<_> =
        macvlans.filter_map(|(spot, it)| Some((it.link?, spot, it))).collect();
    // Of each lower device, the one that received the most multicast.
    macvlans
        .sort_by_key(|(lower, _, it)| (*lower, std::cmp::Reverse(it.stats.or_zero("multicast"))));
    macvlans.dedup_by_key(|(lower, ..)| *lower);
    let is_group = |drops: &TracedDrops| drops.site.audience == Audience::Group;
    for (lower, spot, macvlan) in macvlans {
        let Some(most) = counted(view, ledger, lower, macvlan) else {
            continue;
        };
        let signature = Signature { counters: SIGNATURE.hints, hints: &[], ..SIGNATURE };
        if let Some(loss) = ledger.claim_where(lower, &signature, most, is_group) {
            let finding = ledger.book(Cause::OTHER_KERNEL_DROP, &loss);
            describe(view, &loss, Some((spot, macvlan)), finding);
        }
    }
    // The macvlans may all be in namespaces that are not watched.
    for (lower, _) in view.devices().filter(|_| view.is_traced()) {
        if let Some(loss) = ledger.claim_where(lower, &SIGNATURE, u64::MAX, is_group) {
            describe(view, &loss, None, ledger.book(Cause::OTHER_KERNEL_DROP, &loss));
        }
    }
}

/// How many of the lower device's drops are the queue's, if any can be. Recent kernels drop before
/// they have made a copy to free, so the trace sees nothing and only rules other causes out.
fn counted(view: &View, ledger: &Ledger, lower: Spot, macvlan: &DeviceView) -> Option<u64> {
    let traced = |sites: &'static [Site]| {
        view.drops.iter().filter(move |it| it.spot == lower && Site::any_matches(sites, it.site))
    };
    let others = traced(UNHANDLED).map(|drops| drops.events.saturating_add(drops.blur));
    // What a veth refuses, its peer counts as not sent.
    let refused = view.peer(lower).map(|peer| ledger.balance(peer, Link("tx_dropped")));
    let left = (others.chain(refused))
        .fold(ledger.balance(lower, Link("rx_dropped")), u64::saturating_sub);
    let length = macvlan.facts.broadcast_queue.map_or(DEFAULT_LENGTH, u64::from);
    let passed = macvlan.stats.get("multicast").filter(|passed| !passed.is_total());
    let could_fill = passed.is_some_and(|passed| passed.value() >= length);
    let trickle = view.seconds().unwrap_or(10.0).max(1.0) * TRICKLE_PER_SECOND;
    let stands_out = left as f64 > trickle || view.is_traced() && refused.is_some();
    let is_seen = traced(SIGNATURE.sites).chain(traced(SIGNATURE.shared_sites)).next().is_some();
    (is_seen || could_fill && stands_out).then_some(left)
}

fn describe(view: &View, loss: &Loss, macvlan: Option<(Spot, &DeviceView)>, finding: &mut Finding) {
    let length = macvlan.and_then(|(_, macvlan)| macvlan.facts.broadcast_queue).map(u64::from);
    finding.facts.limit = length;
    let is_seen = !loss.traced.is_empty();
    finding.confidence = match loss.has_site(|site| Site::any_matches(SIGNATURE.sites, site)) {
        true => Confidence::Confirmed,
        false if view.is_traced() => Confidence::Likely,
        false => Confidence::Possible,
    };
    finding.place.direction = Some(Direction::Ingress);
    finding.path = view.lost_after(loss.spot, "macvlan broadcast queue");
    finding.summary = format!(
        "{} dropped {}{}: the queue{} in which multicast and broadcast wait for its macvlans was full.",
        view.the_device(loss.spot),
        count(loss.packets, "frame"),
        if is_seen { "" } else { ", and the counters suggest why" },
        finding.facts.of_limit(""),
    );
    let passed = macvlan.and_then(|(spot, _)| Link("multicast").read(view, spot));
    finding
        .evidence
        .extend(passed.filter(|(_, it)| it.value() > 0).map(|(name, it)| it.evidence(name)));
    match macvlan.zip(length) {
        Some(((spot, macvlan), now)) => {
            let burst = now + loss.packets.min(LONGEST_BURST);
            let longer = (now * 4).max(burst + burst / 4).max(DEFAULT_LENGTH).next_multiple_of(100);
            let kind = if macvlan.is_kind("macvtap") { "macvtap" } else { "macvlan" };
            finding.remedy(
                format!("Lengthen the queue to {longer} frames. The longest that any of the macvlans asks for holds for all."),
                view.fix_device(spot, DeviceChange::BroadcastQueue { kind, frames: longer }),
            );
        }
        None => {
            finding.remedy("Raise bcqueuelen on one of its macvlans (Linux 5.11 or later).", None);
            finding.diagnose_next("Watch the macvlans' namespaces too, to get the command.");
        }
    }
    if !view.is_traced() {
        finding.diagnose_next("Frames of unused protocols and VLANs raise the same counter; tracing tells them apart.");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::DeviceRef;

    fn lower(scene: Scene, dropped: u64, passed: u64) -> Scene {
        let scene = scene.device("eth0", None).link("rx_dropped", dropped);
        let scene =
            scene.device("mv0", Some("macvlan")).link("multicast", passed).with(|macvlan| {
                macvlan.link = Some(DeviceRef { ifindex: Some(1), ..DeviceRef::default() });
                macvlan.broadcast_queue = Some(10);
            });
        scene.on("eth0")
    }

    fn found(scene: Scene) -> Vec<Finding> {
        let findings = crate::diagnose(&scene.build()).findings.into_iter();
        findings.filter(|finding| finding.summary.contains("macvlans")).collect()
    }

    #[test]
    fn a_full_queue_is_loss_at_the_lower_device() {
        let traced =
            |function| lower(Scene::traced(), 790, 500).drops("", function, 790).multicast();
        let counted = lower(Scene::counters(), 790, 500);
        let unseen = lower(Scene::traced(), 799, 500).drops("UNHANDLED_PROTO", "", 9);
        for scene in
            [traced("macvlan_broadcast_enqueue"), traced("macvlan_handle_frame"), counted, unseen]
        {
            let [finding] = &found(scene)[..] else { panic!("not one finding") };
            assert_eq!((finding.severity, finding.packets), (Severity::Loss, Some(790)));
            assert_eq!(finding.place.device.as_deref(), Some("eth0"));
            assert_eq!(
                finding.remedies[0].command.as_deref(),
                Some("ip netns exec lab ip link set dev mv0 type macvlan bcqueuelen 1000")
            );
        }
    }

    #[test]
    fn the_drops_are_not_harmless_where_the_macvlans_are_not_watched() {
        let below = |scene: Scene| {
            let lower = scene.scoped().veth(1500, 1500).link("tx_dropped", 0).on("peer");
            lower.link("rx_packets", 900).link("rx_dropped", 790).protocol("IpInReceives", 900)
        };
        let traced = below(Scene::traced()).drops("", "ip_rcv_finish_core", 900).multicast();
        for scene in [traced, below(Scene::counters())] {
            let report = crate::diagnose(&scene.build());
            let lost: Vec<_> = report.losses().map(|it| (it.cause, it.packets)).collect();
            assert_eq!(lost, [(Cause::UNEXPLAINED_DROP, Some(790))]);
        }
    }

    #[test]
    fn other_drops_below_a_macvlan_are_not_blamed_on_the_queue() {
        let unhandled = lower(Scene::traced(), 790, 500).drops("UNHANDLED_PROTO", "", 790);
        let uncounted = lower(Scene::traced(), 0, 500).drops("", "macvlan_handle_frame", 9);
        let (trickle, quiet) = (lower(Scene::counters(), 5, 500), lower(Scene::counters(), 790, 3));
        for scene in [unhandled.multicast(), uncounted.multicast(), trickle, quiet] {
            assert_eq!(found(scene), []);
        }
    }
}
