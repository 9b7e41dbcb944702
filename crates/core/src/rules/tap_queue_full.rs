//! The process behind a tun, tap or macvtap did not take its packets in time.

use super::prelude::*;
use crate::view::DeviceView;

pub const RULE: Rule = Rule {
    cause: Cause::TapQueueFull,
    needs: &[Need::Links],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
A tun, tap or macvtap device hands packets to a process, usually a virtual machine, through \
a ring of `txqueuelen` entries. When that process does not empty the ring in time, further \
packets are dropped. tcpdump on the device still shows them, because capture runs before the \
drop.

A tun or tap counts it as TX dropped (TX overruns on old kernels); a macvtap as RX errors \
and RX dropped. The trace says FULL_RING.

Draining the ring faster beats making it longer: give the reader a CPU of its own, and the \
guest more queues. A longer ring only helps against bursts.";

const SITES: &[Site] = &[
    Site::reason("FULL_RING").at("tun_*"),
    Site::reason("FULL_RING").at("tap_*"),
    Site::function("tun_net_xmit"),
    Site::function("tap_handle_frame"),
];
const TUN: Signature = Signature {
    sites: SITES,
    hints: &[Link("tx_dropped"), Link("tx_fifo_errors")],
    ..Signature::NONE
};
const MACVTAP: Signature =
    Signature { sites: SITES, hints: &[Link("rx_dropped")], ..Signature::NONE };
/// For a device that was gone before its kind could be read.
const TRACE_ONLY: Signature = Signature { sites: SITES, ..Signature::NONE };

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    let mut losses = Vec::new();
    for (spot, device) in view.devices() {
        // With nobody attached there is no ring to fill.
        let is_attached = device.facts.holder.is_some()
            || device.facts.carrier != Some(false)
            || device.stats.moved("carrier_changes").is_some_and(|change| !change.is_total());
        match device.facts.kind.as_deref() {
            Some("tun") if is_attached => losses.extend(ledger.claim(spot, &TUN)),
            Some("macvtap" | "ipvtap") => losses.extend(ledger.claim(spot, &MACVTAP)),
            _ => {}
        }
    }
    losses.extend(ledger.claim_everywhere(&TRACE_ONLY));
    let unknown = DeviceView::default();
    for loss in losses {
        let finding = ledger.book(RULE.cause, &loss);
        describe(view, view.device(loss.spot).unwrap_or(&unknown), &loss, finding);
    }
}

fn describe(view: &View, device: &DeviceView, loss: &Loss, finding: &mut Finding) {
    let (spot, name, holder) =
        (loss.spot, view.the_device(loss.spot), device.facts.holder.as_ref());
    let is_macvtap = device.is_kind("macvtap") || device.is_kind("ipvtap");
    let reader = holder.map_or("Its reader".to_owned(), ToString::to_string);
    let ring = device.facts.txqueuelen.filter(|&length| length > 0);
    owned_by(finding, holder);
    finding.path =
        if is_macvtap { view.lost_entering(spot) } else { view.lost_leaving(spot, None) };
    finding.path.extend(holder.map(|holder| Stage::passed(&holder.name)));
    finding.out_of =
        device.stats.get(if is_macvtap { "rx_packets" } else { "tx_packets" }).and_then(|taken| {
            // A tun counts a packet only once it is read, so those still in the ring are not known.
            out_of(loss, Some(taken)).filter(|_| is_macvtap || taken.value() > 0)
        });
    finding.summary = format!(
        "{reader} did not take packets from {name} in time: {} found its ring{} full.",
        count(loss.packets, "packet"),
        ring.map(|length| format!(" of {}", number(length.into()))).unwrap_or_default(),
    );
    if !resume_if_stopped(finding, holder) {
        finding.remedy(
            "Let the reader keep up: give it (for a VM, its vhost and vCPU threads) a CPU of its own, and more queues.",
            holder.map(|holder| format!("top -H -p {}", holder.pid)),
        );
    }
    let longer = ring.map_or(4096, |length| length.saturating_mul(4).max(1000));
    finding.remedy(
        format!("Against bursts, lengthen the ring to {longer}. It takes effect at once, and adds delay when full."),
        view.command(spot, format!("ip link set dev {} txqueuelen {longer}", view.device_word(spot))),
    );
    let captured_on =
        if is_macvtap { device.link.and_then(|lower| view.device_name(lower)) } else { None };
    finding.note(format!(
        "tcpdump on {} still shows these packets: capture runs before the drop.",
        captured_on.unwrap_or(name)
    ));
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (Scene::counters().device("tap0", Some("tun")).link("tx_dropped", 400), Some(400)),
            (
                Scene::traced().device("tap0", Some("tun")).link("tx_dropped", 400).drops(
                    "FULL_RING",
                    "tun_net_xmit",
                    400,
                ),
                Some(400),
            ),
            (
                Scene::traced()
                    .device("mvt0", Some("macvtap"))
                    .link("rx_dropped", 9)
                    .link("rx_errors", 9)
                    .drops("", "tap_handle_frame", 9),
                Some(9),
            ),
        ],
        near_miss: vec![
            Scene::counters()
                .device("tap0", Some("tun"))
                .with(|tap| tap.carrier = Some(false))
                .link("tx_dropped", 5),
            Scene::traced().device("tap0", Some("tun")).link("tx_dropped", 5).drops(
                "TAP_FILTER",
                "tun_net_xmit",
                5,
            ),
        ],
    }
}
