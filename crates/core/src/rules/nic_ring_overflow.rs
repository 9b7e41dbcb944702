//! The NIC had a frame and nowhere to put it.

use super::nic;
use super::prelude::*;
use crate::tables::drivers::Meaning;

pub const RULE: Rule = Rule {
    cause: Cause::NicRingOverflow,
    needs: &[Need::DriverStats],
    doc: DOC,
    check,
    #[cfg(test)]
    cases,
};

const DOC: &str = "\
The NIC writes frames into buffers that the host posts in a ring. When the host does not \
empty the ring in time, the NIC drops what arrives. These packets never reach the kernel, so \
neither tcpdump nor a tracer sees them.

Each driver has its own name for it (`rx_missed_errors`, `rx_out_of_buffer`, `rx_discards`), \
and many count it in `rx_dropped` as well.

A longer ring rides out bursts. For steady overload, spread the work over more queues and \
CPUs.";

fn check<'a>(view: &'a View<'a>, ledger: &mut Ledger<'a>) {
    for loss in
        nic::losses(view, Meaning::RingOverflow).filter(|loss| nic::is_hardware(view, loss.spot))
    {
        let Some(device) = view.device(loss.spot) else { continue };
        let (spot, word) = (loss.spot, view.device_word(loss.spot));
        let finding = ledger.book(RULE.cause, &loss);
        finding.place.direction = Some(Direction::Ingress);
        finding.path = nic::path(view, spot, "receive ring");
        finding.out_of = out_of(&loss, device.stats.get("rx_packets"));
        finding.summary = format!(
            "{} dropped {} because the host did not empty its receive ring in time.",
            view.the_device(spot),
            count(loss.packets, "packet"),
        );
        match device.facts.rings.as_ref().and_then(|rings| rings.rx.zip(rings.rx_max)) {
            Some((now, most)) if now < most => finding.remedy(
                format!("Lengthen the ring from {now} to {most} entries. Most drivers reset the link for a moment."),
                view.command(spot, format!("ethtool -G {word} rx {most}")),
            ),
            Some((now, _)) => finding.note(format!("The ring already has its largest size, {now} entries.")),
            None => finding.remedy(
                "Lengthen the ring to the maximum that this prints, with ethtool -G.",
                view.command(spot, format!("ethtool -g {word}")),
            ),
        }
        let cpus = view.recording.host.cpus.unwrap_or(u32::MAX);
        match device
            .facts
            .channels
            .as_ref()
            .and_then(|channels| channels.combined.zip(channels.combined_max))
        {
            Some((now, most)) if now > 0 && now < most.min(cpus) => finding.remedy(
                format!("Spread the work from {now} to {} queues.", most.min(cpus)),
                view.command(spot, format!("ethtool -L {word} combined {}", most.min(cpus))),
            ),
            _ => finding.remedy(
                "Spread the NIC's interrupts over CPUs that are not busy with other work.",
                None,
            ),
        }
        finding.note("tcpdump does not show these packets: they never left the NIC.");
    }
}

#[cfg(test)]
fn cases() -> Cases {
    Cases {
        fire: vec![
            (
                Scene::counters()
                    .device("eth0", None)
                    .link("rx_dropped", 48)
                    .driver("rx_out_of_buffer", 48),
                Some(48),
            ),
            (
                Scene::counters()
                    .device("eth0", None)
                    .driver("[0]: rx_discards", 5)
                    .driver("[1]: rx_discards", 7)
                    .driver("rx_discards", 12),
                Some(12),
            ),
        ],
        near_miss: vec![
            Scene::counters()
                .device("eth0", None)
                .link("rx_dropped", 48)
                .driver("rx_out_of_buffer", 0),
        ],
    }
}
